"""The rows of a running record, held under a cap on their size."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from grad_plugins.record.record import SERIES, STATS, Record

_FEWEST_ROWS = 4
_AROUND = 5  # steps kept on either side of a finding


def _row_bytes(columns: int) -> int:
    per_column = sum(np.dtype(kind).itemsize for kind in STATS.values())
    return columns * per_column + sum(np.dtype(kind).itemsize for kind in SERIES.values())


def _blank(rows: int, columns: int) -> dict[str, np.ndarray]:
    arrays: dict[str, np.ndarray] = {name: np.zeros(rows, kind) for name, kind in SERIES.items()}
    for stat, kind in STATS.items():
        arrays[stat] = np.full((rows, columns), np.nan if kind is np.float64 else 0, kind)
    return arrays


def thin(record: Record, rows: int, marks: Sequence[int]) -> np.ndarray:
    """Choose at most ``rows`` rows: the recent ones, those near ``marks``, and some others.

    Each older stretch keeps its largest norm, so that spikes stay, and one ordinary row, so that
    what remains is not all spikes.
    """
    steps, count = record.steps, len(record.steps)
    if count <= rows:
        return np.arange(count)
    keep = np.zeros(count, bool)
    keep[-max(rows // 2, 1) :] = True
    old = count - int(keep.sum())
    if marks:
        distance = np.abs(steps[:old, None] - np.array(marks[-64:])).min(1)
        nearest = np.argsort(distance, kind="stable")[: rows // 4]
        keep[nearest[distance[nearest] <= _AROUND]] = True
    stretches = (rows - int(keep.sum())) // 2
    if stretches:
        stretch = (steps[:old] - steps[0]) * stretches // (steps[old - 1] - steps[0] + 1)
        starts = np.flatnonzero(np.diff(stretch, prepend=-1))
        # A scaler's routine overflows would otherwise win every stretch.
        norm = record.total_norm[:old]
        size = np.where(np.isfinite(norm), norm, np.where(record.skipped[:old], -1, np.inf))
        sampled = ~np.isnan(record["weight_norm"][:old]).all(1)
        keep[np.lexsort((-size, stretch))[starts]] = True
        keep[np.lexsort((~sampled, stretch))[starts]] = True
    return np.flatnonzero(keep)


def within(record: Record, max_bytes: int, marks: Sequence[int]) -> Record:
    """A copy of a record's arrays, thinned to fit."""
    rows = thin(record, max_bytes // _row_bytes(len(record.names)), marks)
    return Record.from_arrays(record.names, {k: v[rows] for k, v in record.arrays.items()})


class History:
    """Growing arrays. A row is never moved in place, so a record handed out stays true."""

    def __init__(self, max_bytes: int, start: Record | None = None) -> None:
        start = start or Record.empty()
        self._max_bytes = max_bytes
        self.names = list(start.names)
        self._arrays = {name: array.copy() for name, array in start.arrays.items()}
        self._rows = len(start.steps)
        self.marks: list[int] = []

    def record(self) -> Record:
        views = {name: array[: self._rows] for name, array in self._arrays.items()}
        for view in views.values():
            view.flags.writeable = False
        return Record.from_arrays(list(self.names), views)

    def columns(self, names: list[str]) -> np.ndarray | slice:
        """Where these names are. New ones are added, and those that left keep their place."""
        if names != self.names and not set(names) <= set(self.names):
            known = {name: float(column) for column, name in enumerate(names)}
            place = -1.0
            for name in self.names:
                place = known.setdefault(name, place + 1e-6)
            merged = sorted(known, key=known.__getitem__)
            self._move(np.arange(self._rows), self._rows, merged)
        if names == self.names:
            return slice(None)
        column = {name: index for index, name in enumerate(self.names)}
        return np.array([column[name] for name in names], int)

    def _move(self, rows: np.ndarray, capacity: int, names: list[str]) -> None:
        column = {name: index for index, name in enumerate(names)}
        columns = slice(None) if names == self.names else [column[name] for name in self.names]
        arrays = _blank(capacity, len(names))
        for name, array in arrays.items():
            place = (slice(len(rows)), columns) if name in STATS else slice(len(rows))
            array[place] = self._arrays[name][rows]
        self._arrays, self._rows, self.names = arrays, len(rows), names

    @property
    def limit(self) -> int:
        """The most rows that fit."""
        return max(self._max_bytes // _row_bytes(len(self.names)), _FEWEST_ROWS)

    def append(self, block: dict[str, np.ndarray], columns: np.ndarray | slice) -> None:
        """Add rows, at most a quarter of ``limit``. What ``block`` leaves out stays blank."""
        count, limit = len(block["steps"]), self.limit
        if self._rows + count > limit:
            self._move(thin(self.record(), limit - limit // 4, self.marks), limit, self.names)
        elif self._rows + count > len(self._arrays["steps"]):
            self._move(np.arange(self._rows), min(4 * (self._rows + count), limit), self.names)
        rows = slice(self._rows, self._rows + count)
        for name, values in block.items():
            self._arrays[name][(rows, columns) if name in STATS else rows] = values
        self._rows += count

    def fill(self, step: int, values: dict[str, np.ndarray], columns: np.ndarray | slice) -> None:
        """Complete the row of a step, if it is still held."""
        row = int(np.searchsorted(self._arrays["steps"][: self._rows], step))
        if row < self._rows and self._arrays["steps"][row] == step:
            for stat, value in values.items():
                self._arrays[stat][row, columns] = value


class KeptGradients:
    """Whole gradients of the latest steps, under a cap on their size."""

    def __init__(self, max_bytes: int) -> None:
        self._room = max_bytes
        self._steps: deque[tuple[int, dict[str, np.ndarray]]] = deque()
        self.dropped = False

    def add(self, step: int, gradients: dict[str, np.ndarray]) -> None:
        self._steps.append((step, gradients))
        self._room -= sum(gradient.nbytes for gradient in gradients.values())
        while self._room < 0:
            self._room += sum(gradient.nbytes for gradient in self._steps.popleft()[1].values())
            self.dropped = True

    def stacked(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """For each name, the steps and gradients that have the shape of its latest one."""
        shapes = {name: g.shape for _, gradients in self._steps for name, g in gradients.items()}
        stacked = {}
        for name, shape in shapes.items():
            held = {s: g[name] for s, g in self._steps if name in g and g[name].shape == shape}
            stacked[name] = np.array(list(held)), np.stack(list(held.values()))
        return stacked
