"""Copies of the buffers from before a step, since its forward pass has already changed them."""

from collections import defaultdict
from operator import getitem, is_
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from grad_plugins.measure.inventory import is_normalizer, join
from grad_plugins.measure.shards import local
from grad_plugins.options import MIB

MAX_BYTES = 16 * MIB


class Buffers:
    """Remembers up to ``MAX_BYTES`` of buffers, those of normalization layers first."""

    def __init__(self, modules: list[tuple[str, nn.Module]]) -> None:
        self.modules = modules
        self._choose()

    def _choose(self) -> None:
        found = [
            (not is_normalizer(module), join(path, key), module._buffers, key, buffer)
            for path, module in self.modules
            if module._buffers
            for key, buffer in module._buffers.items()
            if buffer is not None
        ]
        self._homes = [home for _, _, home, _, _ in found]
        self._keys = [key for _, _, _, key, _ in found]
        self._seen = [buffer for *_, buffer in found]
        self._lazy = [buffer for buffer in self._seen if is_lazy(buffer)]
        self._saved: list[tuple[Any, str, Tensor, Tensor]] = []
        self.left_out: list[str] = []
        room = MAX_BYTES
        # Masks are constants, and often the largest buffers.
        usable = [
            entry
            for entry in found
            if not is_lazy(entry[-1])
            and entry[-1].dtype != torch.bool
            and entry[-1].layout is torch.strided
        ]
        groups: dict[object, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
        for _, name, home, key, buffer in sorted(usable, key=lambda e: (e[0], e[-1].numel())):
            part = local(buffer).detach()
            if part.nbytes > room:
                self.left_out.append(name)
                continue
            room -= part.nbytes
            copy = part.clone()
            self._saved.append((home, key, buffer, copy))
            # One type and device in a list lets CUDA copy all of it in a few launches.
            copies, sources = groups[part.device, part.dtype]
            copies.append(copy)
            sources.append(buffer if type(buffer) is Tensor else part)
        self._groups = list(groups.values())

    def remember(self) -> None:
        if not self._seen:
            return
        try:
            same = all(map(is_, map(getitem, self._homes, self._keys), self._seen))
            if same and all(map(is_lazy, self._lazy)):
                with torch.no_grad():
                    for copies, sources in self._groups:
                        torch._foreach_copy_(copies, sources)
                return
        except (KeyError, RuntimeError):  # a buffer was deleted, or resized in place
            pass
        self._choose()

    @torch.no_grad()
    def restore(self) -> None:
        for home, key, buffer, copy in self._saved:
            home[key] = buffer
            # Through .data, so that a graph which another optimizer still needs stays valid.
            target = local(buffer.data)
            if target.shape != copy.shape:
                buffer.data = copy.clone()
            elif not target.equal(copy):  # an expanded buffer cannot be written, nor has changed
                target.copy_(copy)
