"""Whether anything clears the gradients between one optimizer step and the next backward pass."""

import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor

from grad_plugins.measure.reading import CLEARED, UNCLEARED
from grad_plugins.measure.sums import COUNT, PEAK

_PAUSE = 50  # steps between two checks of a run that zeroes its gradients in place


class Witness:
    """One small parameter that speaks for its optimizer.

    A gradient that is set to None comes back as a new tensor, which settles the matter for free.
    Only where the same tensor stays is a hook used, to look at it as backward arrives.
    """

    def __init__(self) -> None:
        self._column = -1
        self._gradient: Any = lambda: None
        self._hook: Any = None
        self._held: list[Tensor | None] = []
        self._weights: Tensor | None = None
        self._pause = 0
        self._suspected = False

    def check(self, tensors: list[Tensor], table: np.ndarray, stepped: np.ndarray) -> int | None:
        """After backward: ``CLEARED``, ``UNCLEARED``, or None for no news."""
        if self._pause:
            self._pause -= 1
            return None
        if self._column < 0 or not stepped[self._column] or not table[self._column, PEAK] > 0:
            self.release()
            sizes = np.where(stepped & (table[:, PEAK] > 0), table[:, COUNT], np.inf)
            if not np.isfinite(sizes).any():
                return None
            self._column = int(sizes.argmin())
        tensor = tensors[self._column]
        gradient = tensor.grad
        if type(gradient) is not Tensor or gradient.layout is not torch.strided:
            self._pause = _PAUSE
            return None
        same, self._gradient = self._gradient() is gradient, weakref.ref(gradient)
        if not same:
            return self._acquit() if self._hook else None
        if any(held is None or not held for held in self._held):
            self._pause = _PAUSE
            return self._acquit()
        # Gradients may pile up for as long as no step is taken: that is accumulation.
        sample = tensor.detach().flatten()[:4096].clone()
        moved = self._held and self._weights is not None and not self._weights.equal(sample)
        self._held, self._weights = [], sample
        self._hook = self._hook or tensor.register_hook(self._looker(weakref.ref(tensor)))
        self._suspected |= bool(moved)
        return UNCLEARED if moved else None

    def _looker(self, reference: Any) -> Any:
        @torch.utils.hooks.unserializable_hook
        def look(_: Tensor) -> None:
            gradient = reference().grad
            self._held.append(None if gradient is None else gradient.any())

        return look

    def _acquit(self) -> int | None:
        self.release()
        news, self._suspected = (CLEARED if self._suspected else None), False
        return news

    def release(self) -> None:
        if self._hook:
            self._hook.remove()
        self._hook, self._held, self._weights = None, [], None

    @property
    def column(self) -> int:
        return self._column
