"""The numbers that go to a logger."""

import math

import numpy as np

from grad_plugins.measure.reading import CHANGE, WEIGHT, Reading
from grad_plugins.measure.sums import derive

NORM = "grad/norm"


class Scalars:
    """Gathers the steps between two logging steps, so that none of them goes unseen."""

    def __init__(self) -> None:
        self.norm = math.nan  # the last finite one: a routine overflow must not end a run
        self._latest: dict[int, Reading] = {}  # by stream
        self._update_ratio = math.nan
        self._clips = False
        self._peak = 0.0
        self._steps = self._clipped = self._skipped = 0
        self._epoch_sum, self._epoch_steps = 0.0, 0

    def add(self, reading: Reading, clips: bool) -> None:
        self._steps += 1
        self._clips = clips
        self._clipped += reading.clipped
        self._skipped += reading.skipped
        if reading.probed_step >= 0 and reading.probes is not None:
            change, weight = reading.probes[:, [CHANGE, WEIGHT]].sum(0).tolist()
            self._update_ratio = math.sqrt(change / weight) if weight else math.nan
        if math.isfinite(reading.total_norm) and reading.stepped.any():
            self.norm = reading.total_norm
            self._peak = max(self._peak, self.norm)
            self._epoch_sum += self.norm
            self._epoch_steps += 1
            self._latest[reading.stream] = reading

    def epoch_mean(self) -> float:
        """The mean norm since the last ``new_epoch``."""
        return self._epoch_sum / self._epoch_steps if self._epoch_steps else self.norm

    def new_epoch(self) -> None:
        self._epoch_sum, self._epoch_steps = 0.0, 0

    def report(self, layers: bool, findings: int) -> dict[str, float]:
        """The keys for one logging step; none if no step was measured since the last."""
        if not self._steps:
            return {}
        values = {
            NORM: self.norm if self._latest else math.nan,
            "grad/norm_max": self._peak if self._latest else math.nan,
            "grad/update_ratio": self._update_ratio,
            "grad/skipped_fraction": self._skipped / self._steps,
            "grad/clipped_fraction": self._clipped / self._steps if self._clips else math.nan,
            "grad/findings": float(findings),
        }
        values = {key: value for key, value in values.items() if not math.isnan(value)}
        for reading in self._latest.values() if layers else ():
            values.update(_by_layer(reading))
        self._latest, self._peak = {}, 0.0
        self._steps = self._clipped = self._skipped = 0
        return values


def _by_layer(reading: Reading) -> dict[str, float]:
    columns = np.flatnonzero(reading.layout.selected & reading.present & reading.trainable)
    stats = derive(reading.table[columns], reading.present[columns])
    return {
        f"grad/{stat}/{reading.layout.names[column]}": value
        for stat in ("norm", "mean_abs")
        for column, value in zip(columns.tolist(), stats[stat].tolist(), strict=True)
    }
