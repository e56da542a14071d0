"""Gradients of any kind in, one table of sums out."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from grad_plugins.measure.kernels import builder_for
from grad_plugins.measure.sums import COLUMNS, COUNT, ZEROS, Kernel, merge

_PLANS = 4  # enough for networks or task heads that take turns


def _stored(tensor: Tensor) -> Tensor:
    """The values that a sparse tensor holds, with duplicates summed."""
    return tensor.detach().to_sparse_coo().coalesce().values()


class Plan:
    """The kernels for one pattern of types, sizes, layouts and absent tensors."""

    def __init__(self, tensors: Sequence[Tensor | None], signature: list[Any]) -> None:
        self.signature = signature
        self.present = np.array([tensor is not None for tensor in tensors], bool)
        self._sparse = []
        groups = defaultdict(list)
        for row, tensor in enumerate(tensors):
            if tensor is not None and tensor.layout is not torch.strided:
                self._sparse.append(row)
            elif tensor is not None:
                groups[builder_for(tensor), tensor.device].append(row)
        self._kernels: list[tuple[list[int], np.ndarray, Kernel]] = [
            (rows, np.array(rows), build([tensors[row] for row in rows]))  # type: ignore[misc]
            for (build, _), rows in groups.items()
        ]

    def run(self, tensors: Sequence[Any]) -> np.ndarray:
        if self._kernels and len(self._kernels[0][0]) == len(tensors):
            return self._kernels[0][2](tensors)
        table = np.zeros((len(tensors), COLUMNS))
        for rows, index, kernel in self._kernels:
            table[index] = kernel([tensors[row] for row in rows])
        if self._sparse:
            values = [_stored(tensors[row]) for row in self._sparse]
            parts = np.zeros((2 * len(values), COLUMNS))
            parts[::2] = Plan(values, []).run(values)
            implicit = [tensors[row].numel() for row in self._sparse] - parts[::2, COUNT]
            parts[1::2, COUNT] = parts[1::2, ZEROS] = implicit
            table[self._sparse] = merge(parts, np.arange(0, len(parts), 2))
        return table


class Reader:
    """Reads lists of tensors, and keeps the plans for lists that look alike."""

    def __init__(self) -> None:
        self._plans: list[Plan] = []

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Reader, ()  # plans hold raw addresses, which mean nothing in a copy

    def __call__(self, tensors: Sequence[Tensor | None]) -> tuple[np.ndarray, np.ndarray]:
        """The table of sums, zero where a tensor is None, and which tensors were present."""
        # The kernels read raw memory, so everything that they assume is checked on every call.
        strided = torch.strided
        signature = [
            None
            if t is None
            else (t.dtype, t.numel(), t.get_device(), t.is_contiguous() or (t.shape, t.stride()))
            if t.layout is strided
            else "sparse"
            for t in tensors
        ]
        for plan in self._plans:
            if plan.signature == signature:
                break
        else:
            plan = Plan(tensors, signature)
            self._plans = [plan, *self._plans[: _PLANS - 1]]
        return plan.run(tensors), plan.present
