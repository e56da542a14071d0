"""Which kernel reads which tensor."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from grad_plugins.measure import threads  # noqa: F401  (it must know the process before any fork)
from grad_plugins.measure.portable import PortableKernel
from grad_plugins.measure.sums import Kernel
from grad_plugins.record.findings import warn

Builder = Callable[[Sequence[Tensor]], Kernel]
_REAL = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


def _dense(tensor: Tensor) -> bool:
    """Whether the elements fill one run of memory, in whatever order."""
    if tensor.is_contiguous():
        return True
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.permute(order).is_contiguous()


def builder_for(tensor: Tensor) -> Builder:
    """The fastest kernel that can read this tensor."""
    if tensor.dtype not in _REAL or not _dense(tensor) or type(tensor) is not Tensor:
        return PortableKernel
    if tensor.is_cpu:
        from grad_plugins.measure.cpu import CpuKernel

        return CpuKernel
    return checked_cuda(tensor.device, tensor.dtype) if tensor.is_cuda else PortableKernel


_distrusted: set[torch.device] = set()


@cache
def checked_cuda(device: torch.device, dtype: torch.dtype) -> Builder:
    """The Triton kernel, if it builds on this device and agrees with the portable one."""
    if device in _distrusted:
        return PortableKernel
    ramp = torch.linspace(-3, 5, 40_001, device=device).to(dtype)
    odd = torch.tensor([0, 1, float("nan"), float("inf")], device=device, dtype=dtype)
    probe = [ramp, ramp[:7].clone(), odd]
    try:
        from grad_plugins.measure.cuda import CudaKernel

        if np.allclose(CudaKernel(probe)(probe), PortableKernel(probe)(probe), equal_nan=True):
            return CudaKernel
        problem = "disagrees with the portable one"
    except Exception as error:  # Triton fails in many ways: absent, no C compiler, an old GPU
        problem = f"could not be built ({type(error).__name__}: {error})"
    _distrusted.add(device)
    warn(f"The Triton kernel {problem} on {device}. Using the portable kernel, which is slower.")
    return PortableKernel
