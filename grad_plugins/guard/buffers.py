"""Copies of the buffers from before a step, since its forward pass has already changed them."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from operator import getitem
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from grad_plugins.measure.inventory import is_normalizer, join
from grad_plugins.measure.shards import local
from grad_plugins.options import MIB

MAX_BYTES = 16 * MIB


def _form(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.dtype, tensor.device


def _refill(sources: list[Tensor], whole: Tensor) -> Callable[[], object]:
    """A call that concatenates ``sources`` into ``whole`` again, while they stay where they are."""
    if not (whole.is_cpu and sources[0].is_contiguous()):
        return partial(torch.cat, sources, out=whole)
    # Hundreds of tiny tensors take torch ten times as long to visit as to copy.
    from grad_plugins.measure.cpu_code import concatenate

    addresses = np.array([source.data_ptr() for source in sources], np.int64)
    sizes = np.array([source.nbytes for source in sources], np.int64)
    return partial(concatenate, addresses, sizes, whole.data_ptr())


class Buffers:
    """Remembers up to ``MAX_BYTES`` of buffers, those of normalization layers first."""

    def __init__(self, modules: list[tuple[str, nn.Module]]) -> None:
        self.modules = modules
        holders = [(path, module) for path, module in modules if module._buffers]
        self._holders = sorted(holders, key=lambda holder: not is_normalizer(holder[1]))
        self._choose()

    def _choose(self) -> None:
        self._homes: list[Any] = []
        self._keys: list[str] = []
        self._buffers: list[Tensor] = []
        self._unset: list[tuple[Any, str]] = []
        self.left_out: list[str] = []
        self._settled = True  # every buffer has plain memory, whose address can be checked
        room = MAX_BYTES
        for path, module in self._holders:
            for key, buffer in module._buffers.items():
                if buffer is None:
                    self._unset.append((module._buffers, key))
                # Masks are constants, and often the largest buffers.
                if buffer is None or buffer.dtype == torch.bool or buffer.layout != torch.strided:
                    continue
                if is_lazy(buffer):
                    self._settled = False
                elif (size := local(buffer).nbytes) > room:
                    self.left_out.append(join(path, key))
                else:
                    room -= size
                    self._homes.append(module._buffers)
                    self._keys.append(key)
                    self._buffers.append(buffer)
                    self._settled &= local(buffer) is buffer
        self._parts = [local(buffer).detach() for buffer in self._buffers]
        self._addresses = list(map(Tensor.data_ptr, self._parts))
        self._copy()

    def _copy(self) -> None:
        # One concatenation for each type is several times as fast as one copy for each buffer.
        alike = defaultdict(list)
        for index, part in enumerate(self._parts):
            alike[(part.device, part.dtype) if part.is_contiguous() else index].append(index)
        self._refills: list[Callable[[], object]] = []
        self._copies: dict[int, Tensor] = {}
        for indices in alike.values():
            parts = [self._parts[index] for index in indices]
            sources = [part.view(-1) if part.is_contiguous() else part for part in parts]
            whole = torch.cat(sources)
            self._refills.append(_refill(sources, whole))
            pieces = whole.split([len(source) for source in sources])
            for index, part, piece in zip(indices, parts, pieces, strict=True):
                self._copies[index] = piece.view(part.shape) if part.is_contiguous() else piece

    def _in_place(self) -> bool:
        try:
            if any(home[key] is not None for home, key in self._unset):
                return False
            buffers = map(getitem, self._homes, self._keys)
            return self._settled and list(map(Tensor.data_ptr, buffers)) == self._addresses
        except (KeyError, TypeError):  # a buffer was deleted, or set to None
            return False

    def remember(self) -> None:
        if not self._in_place():
            self._choose()
            return
        for refill in self._refills:
            refill()

    @torch.no_grad()
    def spoilt(self) -> bool:
        """Whether a buffer that was finite or unset before the step now holds NaN or infinity."""
        places = [(self._homes[i], self._keys[i], copy) for i, copy in self._copies.items()]
        return any(
            (now := local(home.get(key))) is not None
            and not now.isfinite().all()
            and (before is None or before.isfinite().all())
            for home, key, before in [*places, *((home, key, None) for home, key in self._unset)]
        )

    @torch.no_grad()
    def restore(self) -> None:
        for home, key in self._unset:
            if home.get(key) is not None and not local(home[key]).isfinite().all():
                home[key] = None
        for index, copy in self._copies.items():
            buffer, part = self._buffers[index], self._parts[index]
            home, key = self._homes[index], self._keys[index]
            if (now := local(home.get(key))) is not None and _form(now) != _form(copy):
                # The model was moved or cast, or a cache has grown and other state expects that.
                if not now.isfinite().all():
                    home[key] = copy.to(now, copy=True)
                continue
            home[key] = buffer
            if local(buffer) is buffer:
                buffer.data = part
            # Through .data, so that a graph which another optimizer still needs stays valid.
            if not part.equal(copy):  # an expanded buffer cannot be written, nor has it changed
                part.data.copy_(copy)
