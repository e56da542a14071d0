"""Copies of the buffers from before a step, since its forward pass has already changed them."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterator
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


def _finite(buffer: Tensor | None) -> bool:
    return buffer is None or is_lazy(buffer) or bool(local(buffer).isfinite().all())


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
        self._lazy: list[Any] = []  # normalization layers whose statistics do not exist yet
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
                    if hasattr(module, "reset_running_stats"):
                        self._lazy.append(module)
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
        self._groups: list[list[Tensor]] = []
        for indices in alike.values():
            parts = [self._parts[index] for index in indices]
            sources = [part.view(-1) if part.is_contiguous() else part for part in parts]
            whole = torch.cat(sources)
            self._groups.append(sources)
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

    def remember(self, careful: bool = False) -> None:
        """Renew the copies. If ``careful``, a module with spoilt buffers keeps its old ones."""
        if not (careful and (spoilt := self._spoilt())):
            self._renew()
            return
        old = {place: copy.clone() for place, copy in self._places() if place[0] in spoilt}
        self._renew()
        for place, copy in self._places():
            if place in old and _form(old[place]) == _form(copy):
                copy.copy_(old[place])

    def _renew(self) -> None:
        if not self._in_place():
            self._choose()
            return
        for refill in self._refills:
            refill()

    def _places(self) -> Iterator[tuple[tuple[int, str], Tensor]]:
        """((id of its module's buffers, key), copy) for each buffer."""
        for index, copy in self._copies.items():
            yield (id(self._homes[index]), self._keys[index]), copy

    @torch.no_grad()
    def _spoilt(self) -> dict[int, str]:
        """Modules with NaN or infinity in a buffer that had none: paths, by id of their buffers."""
        if self._in_place() and all(_finite(torch.cat(group)) for group in self._groups):
            return {}
        known = {place: _finite(copy) for place, copy in self._places()}
        known |= {(id(home), key): True for home, key in self._unset}
        known |= {(id(m._buffers), key): True for m in self._lazy for key in m._buffers}
        return {
            id(module._buffers): path
            for path, module in self._holders
            for key, buffer in module._buffers.items()
            if known.get((id(module._buffers), key)) and not _finite(buffer)
        }

    def heal(self) -> list[str]:
        """Put back the buffers of the modules where one has been spoilt. Returns their paths."""
        spoilt = self._spoilt()
        self._put_back(spoilt)
        return list(spoilt.values())

    def restore(self) -> None:
        self._put_back({id(module._buffers) for _, module in self._holders})

    @torch.no_grad()
    def _put_back(self, homes: Container[int]) -> None:
        for home, key in self._unset:
            if id(home) in homes and not _finite(home.get(key)):
                home[key] = None
        for module in self._lazy:
            if id(module._buffers) in homes and not any(map(is_lazy, module._buffers.values())):
                module.reset_running_stats()
        for index, copy in self._copies.items():
            if id(self._homes[index]) not in homes:
                continue
            buffer, part = self._buffers[index], self._parts[index]
            home, key = self._homes[index], self._keys[index]
            if (now := local(home.get(key))) is not None and _form(now) != _form(copy):
                # The model was moved or cast, or a cache has grown and other state expects that.
                if not _finite(now):
                    home[key] = copy.to(now, copy=True)
                continue
            home[key] = buffer
            if local(buffer) is buffer:
                buffer.data = part
            # Through .data, so that a graph which another optimizer still needs stays valid.
            if not part.equal(copy):  # an expanded buffer cannot be written, nor has it changed
                part.data.copy_(copy)
