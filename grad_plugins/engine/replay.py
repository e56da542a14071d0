"""What it takes to run a past batch again, and to leave no mark by doing so."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves


class Moment(NamedTuple):
    """A batch, and the random state that its forward pass began with."""

    batch: Any
    number: int
    generators: tuple[Any, ...] | None

    @classmethod
    def now(cls, batch: Any, number: int, device: torch.device | None) -> "Moment":
        """``device`` is the model's, or None if the batch will never be replayed."""
        if device is None:
            return cls(batch, number, None)
        on_device = None
        if device.type != "cpu":
            on_device = torch.get_device_module(device).get_rng_state(device)
        numpy = np.random.get_state(legacy=False)
        return cls(batch, number, (torch.get_rng_state(), random.getstate(), numpy, on_device))

    def rewind(self, device: torch.device) -> None:
        assert self.generators is not None
        on_cpu, python, numpy, on_device = self.generators
        torch.set_rng_state(on_cpu)
        random.setstate(python)
        np.random.set_state(numpy)
        if on_device is not None:
            torch.get_device_module(device).set_rng_state(on_device, device)


def size_of(batch: Any) -> int:
    """The bytes in a batch's tensors."""
    leaves = tree_leaves(batch)
    return sum(leaf.numel() * leaf.element_size() for leaf in leaves if isinstance(leaf, Tensor))


_MODULE_OWN = frozenset(vars(nn.Module()))


@contextmanager
def attributes_preserved(model: nn.Module) -> Iterator[None]:
    """Undo what a training step keeps on its modules: counters, lists of outputs, metric states."""
    with ExitStack() as stack:
        for module in model.modules():
            attributes = vars(module)
            stack.callback(_refill, attributes, dict(attributes))
            for name in attributes.keys() - _MODULE_OWN:
                value = attributes[name]
                if type(value) in (list, dict, set):
                    stack.callback(_refill, value, value.copy())
                elif type(value) is Tensor and not value.requires_grad:
                    attributes[name] = value.clone()
        yield


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list) else container.update)(contents)
