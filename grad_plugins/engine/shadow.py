"""Standing in for a framework's method for a moment, where it offers no hook late enough."""

from collections.abc import Callable
from typing import Any

_ABSENT = object()


class Shadows:
    """Instance attributes that hide methods until ``lift`` is called."""

    def __init__(self) -> None:
        self._hidden: list[tuple[dict[str, Any], str, Any]] = []

    def __bool__(self) -> bool:
        return bool(self._hidden)

    def cast(self, target: object, name: str, stand_in: Callable[..., Any]) -> None:
        attributes = vars(target)
        self._hidden.append((attributes, name, attributes.get(name, _ABSENT)))
        attributes[name] = stand_in

    def lift(self) -> None:
        while self._hidden:
            attributes, name, before = self._hidden.pop()
            if before is _ABSENT:
                attributes.pop(name, None)
            else:
                attributes[name] = before
