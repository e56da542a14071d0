"""Whether to apply an update, and whether to go on."""

from collections.abc import Collection
from dataclasses import dataclass

from grad_plugins.options import Options, as_tuple


@dataclass(frozen=True)
class Verdict:
    """What to do with the step that was just observed.

    Attributes:
        skip: Do not call ``optimizer.step()``.
        stop: End training after this step. It comes with ``skip``, except for ``stop_after_steps``.
        kind: The kind of finding behind either, if any.
    """

    skip: bool = False
    stop: bool = False
    kind: str | None = None


GO = Verdict()


class NonFiniteWeightsError(RuntimeError):
    """The weights hold NaN or infinity, and saving them could replace a good checkpoint."""


class Policy:
    """Applies ``stop_on``, ``skip_on`` and ``stop_after_steps``, and keeps their counts."""

    def __init__(self, options: Options) -> None:
        self.stop_on = frozenset(as_tuple(options.stop_on))
        self.skip_on = frozenset(as_tuple(options.skip_on))
        self._most_skips = options.max_consecutive_skips
        self._most_steps = options.stop_after_steps
        self.applied = 0
        self.skips: dict[int, int] = {}  # in a row, by stream
        self.stop_reason: str | None = None
        self.halted = False  # a veto has ended the run, and other optimizers have yet to step
        self.watches_every_step = bool({"nonfinite", "spike"} & (self.stop_on | self.skip_on))

    def restart(self) -> None:
        """Begin a fit. One that follows a stop has its own count of steps."""
        if self.stop_reason:
            self.applied = 0
        self.skips, self.stop_reason, self.halted = {}, None, False

    @property
    def over(self) -> bool:
        """Whether no update may be applied, although the framework has not stopped yet."""
        return self.halted or (self._most_steps is not None and self.applied >= self._most_steps)

    def judge(self, stream: int, event: str | None, lasting: Collection[str]) -> Verdict:
        """Decide on a step from what happened in it and the lasting problems seen at it."""
        if event == "overflow":
            return GO
        if event == "ruined":
            guarded = "nonfinite" in self.stop_on | self.skip_on
            return Verdict(guarded, guarded, "nonfinite")
        if event in self.skip_on:
            self.skips[stream] = self.skips.get(stream, 0) + 1
            if self.skips[stream] <= self._most_skips:
                return Verdict(True, False, event)
            # Spikes that never end are the new normal. NaN is never worth applying.
            if event == "nonfinite" or event in self.stop_on:
                return Verdict(True, True, event)
        elif event in self.stop_on:
            return Verdict(True, True, event)
        self.skips[stream] = 0
        if not self.stop_reason and (kinds := self.stop_on.intersection(lasting)):
            return Verdict(True, True, min(kinds))
        return Verdict(True, True) if self.over else GO

    def count(self) -> Verdict:
        """Count an update that is applied."""
        self.applied += 1
        if self._most_steps is None or self.applied < self._most_steps:
            return GO
        self.stop_reason = self.stop_reason or (
            f"stop_after_steps: {self.applied} optimizer steps were applied, as asked."
        )
        return Verdict(stop=True)
