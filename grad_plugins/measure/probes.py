"""The occasional measurements: how far weights move, which units live, and who clears ``.grad``."""

from collections import defaultdict

import numpy as np
from torch.nn.parameter import is_lazy

from grad_plugins.measure.clearing import Witness
from grad_plugins.measure.inventory import Inventory
from grad_plugins.measure.reading import CHANGE, PROBES, Reading
from grad_plugins.measure.shards import local
from grad_plugins.measure.sums import COUNT, ZEROS
from grad_plugins.measure.units import UnitProbe
from grad_plugins.measure.updates import BUDGET, Sampler

# Steps between samples of the weights. Primes, so that parts which take turns are all seen.
_SAMPLE_SMALL, _SAMPLE_LARGE, _SAMPLE_MANY = 11, 23, 47


class Probes:
    """Fills one table between two steps, for as long as the parameters stay the same."""

    def __init__(self, inventory: Inventory) -> None:
        self._tensors = inventory.tensors
        self.units, self._sampler = UnitProbe(), Sampler()
        self._witnesses: dict[int, Witness] = defaultdict(Witness)
        self._sample_after: dict[int, int] = defaultdict(int)
        self._table: np.ndarray | None = None
        self._step = -1  # the step whose update the table describes

    def blank(self) -> np.ndarray:
        return np.zeros((len(self._tensors), PROBES))

    def _open(self) -> np.ndarray:
        if self._table is None:
            self._table = self.blank()
        return self._table

    def sample(self, reading: Reading) -> None:
        """Before an update: copy some weights, if it is time to see how far they move."""
        if reading.step < self._sample_after[reading.stream]:
            return
        columns = np.flatnonzero(reading.trainable)
        pause = _SAMPLE_SMALL if reading.layout.size[columns].sum() <= BUDGET else _SAMPLE_LARGE
        pause = _SAMPLE_MANY if len(columns) > 100 else pause
        first = not self._sample_after[reading.stream]
        self._sample_after[reading.stream] = reading.step + (1 if first else pause)
        sparse = reading.table[:, ZEROS] > 0.9 * reading.table[:, COUNT]
        by_rows = (reading.layout.embedding | sparse).tolist()
        tensors = self._tensors
        chosen = [
            (c, local(tensors[c]), local(tensors[c].grad) if by_rows[c] else None)
            for c in columns.tolist()
            if not is_lazy(tensors[c])
        ]
        self._sampler.take(reading.step, chosen)

    def settle(self) -> None:
        """After an update: compare the weights with their sample."""
        if self._sampler.step is not None:
            self._sampler.compare(self._open())
            self._step = self._sampler.step
            self._sampler.forget()

    def peek(self) -> tuple[int, np.ndarray] | None:
        """This rank's last sampled update, before a later step has brought it in."""
        if self._sampler.step is None:
            return None if self._table is None else (self._step, self._table)
        table = self.blank()
        self._sampler.compare(table)
        return (self._sampler.step, table) if table[:, CHANGE].any() else None

    def take(
        self, sums: np.ndarray, stepped: np.ndarray, stream: int, units: bool
    ) -> tuple[np.ndarray | None, int]:
        """After backward: the table, if anything was measured, and the step that was sampled."""
        self.settle()
        witness = self._witnesses[stream]
        if (news := witness.check(self._tensors, sums, stepped)) is not None:
            self._open()[witness.column, news] = 1
        if units and self.units.alive:
            self.units.report(self._open())
        taken = self._table, self._step
        self._table, self._step = None, -1
        return taken

    def release(self) -> None:
        """Remove every hook."""
        for witness in self._witnesses.values():
            witness.release()
