"""Measurements that look at every element: whole gradients and histograms."""

import numpy as np
import torch
from torch import Tensor

from grad_plugins.measure.portable import pieces

BINS = 64


def copy_of(gradient: Tensor, scale: float) -> np.ndarray:
    """The true gradient as a dense array. Half precision is widened, since unscaling underflows."""
    wide = torch.promote_types(gradient.dtype, torch.float32)
    copy = gradient.detach().to_dense().to("cpu", wide, copy=True)
    return copy.div_(scale).resolve_conj().numpy()


@torch.no_grad()
def histogram(gradient: Tensor, peak: float, scale: float) -> tuple[np.ndarray, np.ndarray]:
    """Counts and bin edges of a finite gradient whose largest true magnitude is ``peak``."""
    size, peak = gradient.numel(), peak or 1.0
    if gradient.layout is not torch.strided:
        gradient = gradient.to_sparse_coo().coalesce().values()
    counts = np.zeros(BINS, np.int64)
    counts[BINS // 2] = size - gradient.numel()
    for piece in pieces(gradient.real, 2**20):
        wide = torch.promote_types(piece.dtype, torch.float32)
        # Unlike histc, bincount is allowed on CUDA when deterministic algorithms are on.
        bins = (piece.to(wide) / (peak * scale)).add_(1).mul_(BINS / 2).clamp_(0, BINS - 1)
        counts += bins.int().flatten().bincount(minlength=BINS).cpu().numpy()
    return counts, np.linspace(-peak, peak, BINS + 1)
