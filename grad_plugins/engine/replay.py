"""What it takes to run a past batch again, and to leave no mark by doing so."""

import ctypes
import random
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from grad_plugins.measure.inventory import MODULE_OWN

_TWISTER_BYTES = 4 * 625  # 624 words and a position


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
        numpy = _numpy_state()
        return cls(batch, number, (torch.get_rng_state(), random.getstate(), numpy, on_device))

    def rewind(self, device: torch.device) -> None:
        assert self.generators is not None
        on_cpu, python, numpy, on_device = self.generators
        torch.set_rng_state(on_cpu)
        random.setstate(python)
        np.random.set_state(numpy)
        if on_device is not None:
            torch.get_device_module(device).set_rng_state(on_device, device)


def _numpy_state() -> Any:
    """NumPy takes tens of microseconds to export its state, which most steps leave untouched."""
    generator = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if type(generator) is not np.random.MT19937:
        return np.random.get_state(legacy=False)
    return _exported(ctypes.string_at(generator.ctypes.state_address, _TWISTER_BYTES))


@lru_cache(maxsize=1)
def _exported(fingerprint: bytes) -> Any:
    return np.random.get_state(legacy=False)


def size_of(batch: Any) -> int:
    """The bytes in a batch's tensors."""
    leaves = tree_leaves(batch)
    return sum(leaf.numel() * leaf.element_size() for leaf in leaves if isinstance(leaf, Tensor))


@contextmanager
def attributes_preserved(things: Iterable[object]) -> Iterator[None]:
    """Undo what a training step keeps on these objects: counters, lists, metric states."""
    with ExitStack() as stack:
        for thing in things:
            attributes = vars(thing)
            stack.callback(_refill, attributes, dict(attributes))
            for name in attributes.keys() - MODULE_OWN:
                value = attributes[name]
                if type(value) in (list, dict, set):
                    stack.callback(_refill, value, value.copy())
                elif type(value) is Tensor and not value.requires_grad:
                    attributes[name] = value.clone()
        yield


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list) else container.update)(contents)
