"""A problem, its cause, and the message that tells the user about both."""

import os
import warnings
from dataclasses import dataclass
from typing import Any

from grad_plugins.record.names import plain


class GradientWarning(UserWarning):
    """The category of every warning that this package gives."""


def warn(message: str) -> None:
    """Give a ``GradientWarning``. Python's own memory of repeats would hide a second run's."""
    warnings.warn_explicit(message, GradientWarning, "grad_plugins", 0, module="grad_plugins")


@dataclass(frozen=True)
class Cause:
    """The operation to blame.

    Attributes:
        op: The name that the user typed, such as ``floor``.
        module: Path of the module that ran it; "" for the model itself or the loss.
        filename: File of the user's line, where there is one.
        lineno: Number of that line.
        function: Qualified name of the function around it.
        source: Text of that line.
        reason: Why this operation does the damage, and what to do instead.
    """

    op: str
    module: str = ""
    filename: str | None = None
    lineno: int | None = None
    function: str = ""
    source: str = ""
    reason: str = ""

    def __str__(self) -> str:
        place = f"Cause: {self.op}"
        if self.function:
            place += f" in {self.function}"
        if self.filename:
            place += f", {os.path.basename(self.filename)}:{self.lineno}"
        if self.module:
            place += f" (module {self.module})"
        lines = [place, self.source and f"    {self.source}", self.reason]
        return "\n".join(plain(line) for line in lines if line)


@dataclass(frozen=True)
class Finding:
    """One problem. ``str(finding)`` is the whole message.

    Attributes:
        kind: One of the ten kinds, such as "zero".
        parameters: Names of the affected parameters.
        step: The step at which it began.
        what: One sentence: where, and the numbers that show it.
        advice: What to try. A cause's own reason takes its place in the message.
        cause: The operation to blame, if any.
        details: Further sentences: symptoms folded in, what became of the update, why there is
            no cause.
        batch: Index in its epoch of the batch behind a one-off event.
        cleared: The step at which the problem had gone away, if it did.
    """

    kind: str
    parameters: tuple[str, ...]
    step: int
    what: str
    advice: str = ""
    cause: Cause | None = None
    details: tuple[str, ...] = ()
    batch: int | None = None
    cleared: int | None = None

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "Finding":
        """The inverse of ``dataclasses.asdict``, also after a trip through JSON."""
        rebuilt = {
            "parameters": tuple(data["parameters"]),
            "details": tuple(data["details"]),
            "cause": data["cause"] and Cause(**data["cause"]),
        }
        return cls(**{**data, **rebuilt})

    def __str__(self) -> str:
        lines = [f"{self.kind}: {self.what}"]
        if self.cause:
            lines += str(self.cause).split("\n")
        lines += self.details
        if self.advice and not (self.cause and self.cause.reason):
            lines.append(f"Try: {self.advice}")
        if self.cleared is not None:
            lines.append(f"This cleared up by step {self.cleared}.")
        return "\n  ".join(map(plain, lines))
