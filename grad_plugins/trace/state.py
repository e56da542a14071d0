"""Running a forward and backward pass that leaves no mark."""

import random
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from grad_plugins.trace.probe import is_local


@contextmanager
def gradients_set_aside(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Inside, these tensors have no gradient; afterwards each has the one that it had.

    Hooks that take a finished gradient are off, since they may step an optimizer.
    """
    with ExitStack() as stack:
        for tensor in tensors:
            stack.callback(setattr, tensor, "grad", tensor.grad)
            tensor.grad = None
            if hooks := tensor._post_accumulate_grad_hooks:
                stack.callback(hooks.update, dict(hooks))
                hooks.clear()
        yield


@contextmanager
def preserved(model: nn.Module) -> Iterator[None]:
    """Afterwards, leave gradients, weights, buffers and random state as they were.

    Gradients are None inside. The copies of weights and buffers are kept in main memory.
    """
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(list(devices)))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.enter_context(gradients_set_aside(model.parameters()))
        for module in model.modules():
            for slots in (module._parameters, module._buffers):
                stack.callback(_refill, slots, dict(slots.items()))
        for tensor in (*model.parameters(), *model.buffers()):
            if not nn.parameter.is_lazy(tensor) and not tensor.is_meta:
                # Writes through .data leave the version alone, so the user's graphs stay valid.
                data = tensor.data
                stack.callback(_restore, tensor, data, _shard(data).to("cpu", copy=True))
        yield


def _shard(tensor: Any) -> Tensor:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def _refill(slots: dict[str, Any], contents: dict[str, Any]) -> None:
    for name in set(slots.keys()) - contents.keys():
        del slots[name]
    for name, tensor in contents.items():
        slots[name] = tensor


def _restore(tensor: Tensor, data: Tensor, values: Tensor) -> None:
    if is_local(tensor):
        tensor.data = data
    # An expanded buffer cannot be written to, and so cannot have changed.
    if data.layout != torch.strided or not torch.equal(_shard(data).cpu(), values):
        _shard(data).copy_(values)
