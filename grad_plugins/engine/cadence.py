"""Which steps get a row under ``every_n_steps``."""


class Cadence:
    """Each optimizer's first step in every ``length`` steps, so that none is always passed over."""

    def __init__(self, length: int) -> None:
        self._length = length
        self._recorded: dict[int, int] = {}  # the last stretch with a row, by optimizer

    def meet(self, optimizer: int) -> None:
        """Count an optimizer whose step was not measured."""
        self._recorded.setdefault(optimizer, -1)

    def owes(self, step: int) -> bool:
        """Whether this step may get a row, before it is known whose step it is."""
        stretch, place = divmod(step, self._length)
        return not place or (len(self._recorded) > 1 and min(self._recorded.values()) < stretch)

    def take(self, step: int, optimizer: int, optimizers: int) -> bool:
        """Whether this step gets a row."""
        stretch, place = divmod(step, self._length)
        due = not place or (optimizers > 1 and self._recorded.get(optimizer) != stretch)
        self._recorded[optimizer] = stretch
        return due
