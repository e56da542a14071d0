"""Readings in, a Record out. Statistics are derived for many steps at once."""

import numpy as np

from grad_plugins.measure.reading import Layout, Reading
from grad_plugins.measure.sums import COUNT, derive
from grad_plugins.measure.updates import update_ratio
from grad_plugins.options import Options
from grad_plugins.record import Record
from grad_plugins.record.history import History, KeptGradients

_BATCH_CELLS = 2**13  # small enough to derive within the cache
_SERIES = ("total_norm", "loss", "lr", "skipped", "clipped", "optimizer_index")


class Recorder:
    """Holds the history, and the readings that have not been written to it yet."""

    def __init__(self, options: Options, start: Record | None = None) -> None:
        self.history = History(options.max_history_bytes, start)
        self.kept = KeptGradients(options.max_gradient_bytes)
        self._layout: Layout | None = None
        self._waiting: list[Reading] = []
        self._updates: list[tuple[int, np.ndarray]] = []
        self._batch = 1

    def follow(self, layout: Layout) -> None:
        if layout is self._layout:
            return
        self._flush()
        self._layout = layout
        self._rows = slice(None) if layout.selected.all() else np.flatnonzero(layout.selected)
        names = [layout.names[column] for column in np.flatnonzero(layout.selected)]
        self._columns = self.history.columns(names)
        self._batch = max(
            min(_BATCH_CELLS // (len(layout.names) + 100), self.history.limit // 4), 1
        )

    def add(self, reading: Reading) -> None:
        self._waiting.append(reading)
        if len(self._waiting) >= self._batch:
            self._flush()

    def add_update(self, step: int, probes: np.ndarray) -> None:
        """The weights' change in an earlier step, which only shows once that step is over."""
        self._updates.append((step, probes))

    def _flush(self) -> None:
        readings, self._waiting = self._waiting, []
        if readings:
            table = np.array([reading.table[self._rows] for reading in readings])
            trainable = np.array([reading.trainable[self._rows] for reading in readings])
            present = np.array([reading.present[self._rows] for reading in readings]) & trainable
            block = derive(table, present)
            size = np.where(present, table[..., COUNT], readings[0].layout.size[self._rows])
            block.update(has_grad=present, trainable=trainable, size=size)
            block["steps"] = np.array([reading.step for reading in readings])
            for name in _SERIES:
                block[name] = np.array([getattr(reading, name) for reading in readings])
            self.history.append(block, self._columns)
        for step, probes in self._updates:
            ratio, norm = update_ratio(probes[self._rows])
            self.history.fill(step, {"update_ratio": ratio, "weight_norm": norm}, self._columns)
        self._updates = []

    def record(self) -> Record:
        self._flush()
        return self.history.record()
