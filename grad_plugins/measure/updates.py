"""How far the weights really move in one step, from a sample taken before and after it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from grad_plugins.measure.reading import CHANGE, MOVED, OVERLAP, SAMPLED, WEIGHT

BUDGET = 2**17  # elements in one sample, over all parameters
_LEAST = 32  # elements for each parameter, however many there are
_BUSIEST_ROWS = 256


@dataclass
class _Part:
    """Some elements of one parameter, each standing for ``weight`` elements of it."""

    column: int
    tensor: Tensor
    index: Tensor | None  # None for all of them
    weight: float

    def __len__(self) -> int:
        return self.tensor.numel() if self.index is None else len(self.index)


def _share(sizes: np.ndarray) -> int:
    """The most elements that one parameter may give, so that all together fit the budget."""
    ordered = np.sort(sizes)
    even = (BUDGET - np.cumsum(ordered) + ordered) // np.arange(len(ordered), 0, -1)
    too_large = ordered > even
    return max(int(even[too_large.argmax()]), _LEAST) if too_large.any() else BUDGET


def _busy_rows(gradient: Tensor) -> np.ndarray:
    """The rows that have a gradient or, where most do, those with the largest."""
    if gradient.layout is not torch.strided:
        return np.unique(gradient.to_sparse_coo()._indices()[0].cpu().numpy())
    others = tuple(range(1, gradient.ndim))
    norms = torch.linalg.vector_norm(gradient, dim=others)
    if 4 * norms.count_nonzero() <= len(norms):
        return norms.nonzero()[:, 0].cpu().numpy()
    return norms.topk(min(_BUSIEST_ROWS, len(norms) // 4)).indices.cpu().numpy()


def _dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (a * b.conj()).real if np.iscomplexobj(a) else a * b


class Sampler:
    """Copies some weights before a step, and compares them after it."""

    def __init__(self) -> None:
        self._random = np.random.default_rng(0)  # our own, so the user's draws are untouched
        self._positions: dict[tuple[int, int], np.ndarray] = {}
        self._taken: list[tuple[list[_Part], np.ndarray]] = []
        self.step: int | None = None  # the step whose sample awaits its comparison

    def _spread(self, size: int, count: int) -> np.ndarray:
        """One random position in each of ``count`` equal stretches of ``range(size)``."""
        if size <= count:
            return np.arange(size)
        return ((np.arange(count) + self._random.random(count)) * (size / count)).astype(np.int64)

    def _parts(self, column: int, tensor: Tensor, share: int, gradient: Tensor | None) -> list:
        size = tensor.numel()
        if size <= share:
            return [_Part(column, tensor, None, 1.0)]
        if (size, share) not in self._positions:
            self._positions[size, share] = self._spread(size, share)
        strata = [(self._positions[size, share], size)]
        if gradient is not None and tensor.ndim > 1:
            # An even sample would miss the few rows of an embedding that one batch moves.
            rows, width = _busy_rows(gradient), size // len(tensor)
            within = self._spread(len(rows) * width, max(share, 4096))
            others = strata[0][0][~np.isin(strata[0][0] // width, rows)]
            busy = rows[within // width] * width + within % width
            strata = [(others, size - len(rows) * width), (busy, len(rows) * width)]
        return [
            _Part(column, tensor, torch.from_numpy(index).to(tensor.device), count / len(index))
            for index, count in strata
            if len(index)
        ]

    @staticmethod
    def _gather(parts: list[_Part]) -> np.ndarray:
        flat = torch.cat(
            [p.tensor.reshape(-1) if p.index is None else p.tensor.take(p.index) for p in parts]
        )
        return flat.cpu().to(torch.promote_types(flat.dtype, torch.float64)).numpy()

    @torch.no_grad()
    def take(self, step: int, chosen: Sequence[tuple[int, Tensor, Tensor | None]]) -> None:
        """Sample (column, weights, gradient if only a few of its rows matter) before a step."""
        sizes = np.array([tensor.numel() for _, tensor, _ in chosen], np.int64)
        share = _share(sizes) if len(sizes) else 0
        by_device: dict[torch.device, list[_Part]] = defaultdict(list)
        for (column, tensor, gradient), size in zip(chosen, sizes.tolist(), strict=True):
            if size and tensor.layout is torch.strided:
                by_device[tensor.device] += self._parts(column, tensor, share, gradient)
        self._taken = [(parts, self._gather(parts)) for parts in by_device.values()]
        self.step = step

    @torch.no_grad()
    @np.errstate(all="ignore")
    def compare(self, probes: np.ndarray) -> None:
        """Add the sums for the change since ``take`` to ``probes``."""
        for parts, before in self._taken:
            lengths = np.array([len(part) for part in parts])
            after = self._gather(parts)
            if len(after) != len(before):  # a layer was resized in place
                continue
            starts = np.cumsum(lengths) - lengths
            change = np.subtract(after, before, out=after)
            sums = np.empty((len(parts), SAMPLED + 1))
            sums[:, CHANGE] = np.add.reduceat(_dot(change, change), starts)
            sums[:, WEIGHT] = np.add.reduceat(_dot(before, before), starts)
            sums[:, OVERLAP] = np.add.reduceat(_dot(change, before), starts)
            sums[:, MOVED] = np.add.reduceat(change != 0, starts, dtype=np.int32)
            sums[:, SAMPLED] = lengths
            sums *= np.array([part.weight for part in parts])[:, None]
            np.add.at(probes[:, : SAMPLED + 1], [part.column for part in parts], sums)

    def forget(self) -> None:
        self._taken, self.step = [], None


@np.errstate(all="ignore")
def update_ratio(probes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The change over the weights' norm, and that norm. NaN where undefined or not sampled."""
    norm = np.where(probes[:, SAMPLED] > 0, np.sqrt(probes[:, WEIGHT]), np.nan)
    ratio = np.where(probes[:, CHANGE] == 0, 0 * norm, np.sqrt(probes[:, CHANGE]) / norm)
    return np.where((norm == 0) & (ratio != 0), np.nan, ratio), norm
