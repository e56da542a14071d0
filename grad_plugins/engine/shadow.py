"""Standing in for a framework's method for a while, where it offers no hook at the right moment."""

from collections.abc import Callable
from typing import Any


class _StandIn:
    def __init__(self, target: object, name: str, function: Callable[..., Any]) -> None:
        self.target, self.name = target, name
        self.function: Callable[..., Any] | None = function
        self.hidden, self.hid_own = getattr(target, name), name in vars(target)

    @property
    def __wrapped__(self) -> Any:  # for libraries that inspect the method's signature
        return self.hidden

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.function is None:
            return self.hidden(*args, **kwargs)
        return self.function(self.hidden, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.target, self.name)  # a copy of the target gets its own method back


class Shadows:
    """Instance attributes that hide methods until ``lift`` is called."""

    def __init__(self) -> None:
        self._cast: list[_StandIn] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Shadows, ()

    def cast(self, target: object, name: str, function: Callable[..., Any]) -> None:
        """Send calls of the method to ``function``, with the hidden method as first argument."""
        self._cast.append(_StandIn(target, name, function))
        vars(target)[name] = self._cast[-1]

    def lift(self) -> None:
        while self._cast:
            stand_in = self._cast.pop()
            stand_in.function = None
            # Another callback's may lie on top. Ours then passes calls on until that one goes.
            attributes, name = vars(stand_in.target), stand_in.name
            while isinstance(top := attributes.get(name), _StandIn) and top.function is None:
                del attributes[name]
                if top.hid_own:
                    attributes[name] = top.hidden
