"""The rows of statistics that the summary and the report both show."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from grad_plugins.record.names import plain
from grad_plugins.views.layers import Layer, blamed
from grad_plugins.views.readings import FAULTS, WORDS, Snapshot, State, pooled

HEADINGS = ("size", "norm", "mean|g|", "max|g|", "zeros", "update")
_KIND_OF = {State.ZERO: "zero", State.MISSING: "missing", State.NONFINITE: "nonfinite"}


class Row(NamedTuple):
    """One layer: a cell under each of ``HEADINGS``, and what is wrong with it, if anything."""

    cells: list[str]
    status: str
    troubled: bool


def rows(names: Sequence[str], layers: Sequence[Layer], moment: Snapshot) -> list[Row]:
    """One row for each layer."""
    stats = pooled(moment.stats, layers)
    found = blamed(names, layers, moment.findings)
    table = []
    for index, (layer, kinds) in enumerate(zip(layers, found, strict=True)):
        value = {stat: values[index] for stat, values in stats.items()}
        counts, whole = moment.counts(layer), len(layer.columns)
        trouble = {plain(kind): count for kind, count in kinds.items()}
        for state in FAULTS:
            if counts[state] > kinds[_KIND_OF[state]]:
                trouble[WORDS[state]] = counts[state]
        status = {**trouble, WORDS[State.IDLE]: counts[State.IDLE]}
        words = [word if n == whole else f"{word} ({n}/{whole})" for word, n in status.items() if n]
        table.append(Row(_cells(value), ", ".join(words), bool(trouble)))
    return table


def _cells(value: dict[str, np.ndarray]) -> list[str]:
    size = _count(int(value["size"]))
    if not value["has_grad"]:
        return [size, *"-" * (len(HEADINGS) - 1)]
    update = "-" if np.isnan(value["update_ratio"]) else _number(value["update_ratio"])
    sizes = [_number(value[stat]) for stat in ("norm", "mean_abs", "max_abs")]
    return [size, *sizes, _share(float(value["zero_fraction"])), update]


def _number(value: np.ndarray) -> str:
    return "0" if value == 0 else f"{value:.1e}"


def _share(fraction: float) -> str:
    """Only a gradient that is all zero reads 100%."""
    return ">99%" if 0.99 < fraction < 1 else f"{fraction:.0%}"


def _count(number: int) -> str:
    for unit, scale in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if number >= 0.9995 * scale:
            return f"{number / scale:.3g}{unit}"
    return str(number)
