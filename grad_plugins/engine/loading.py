"""Noticing ``load_state_dict`` in a plain loop, whose buffers were copied at the step before."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any
from weakref import WeakMethod

from torch import nn

from grad_plugins.engine.shadow import Shadows


def _load(listener: WeakMethod, hidden: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    result = hidden(*args, **kwargs)
    if (then := listener()) is not None:
        then()
    return result


class LoadWatch(Shadows):
    """Calls the method ``then`` after each load into a module with buffers, while it is alive.

    torch's own load hooks would be pickled with the model, and tie its file to this package.
    """

    def __init__(self, modules: Iterable[nn.Module], then: Callable[[], None]) -> None:
        super().__init__()
        for module in modules:
            if next(module.buffers(), None) is not None:
                self.cast(module, "load_state_dict", partial(_load, WeakMethod(then)))

    def __del__(self) -> None:
        self.lift()
