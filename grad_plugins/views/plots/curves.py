"""The panels over the heat map: total norm, loss, and the events of the run."""

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from grad_plugins.record import Record
from grad_plugins.record.names import plain
from grad_plugins.views.layers import shorten
from grad_plugins.views.plots import figure as draw
from grad_plugins.views.readings import COLOURS, WORDS, State
from grad_plugins.views.timeline import windows

_MOST_POINTS = 1000
_INCHES_PER_LETTER = 0.07
_LINES = (COLOURS[State.FINE], "#2a9d6f", "#7f5539", "#41a5b4")


def total_norm(ax: Axes, record: Record) -> list[Artist]:
    """The total norm, with marks for what a log axis cannot show and for skipped updates."""
    norm = record.total_norm
    handles = _curves(ax, record, draw.drawable(norm), "total norm")
    _log_scale(ax, draw.drawable(norm))
    for where, height, marker, colour, label in (
        (record.clipped, 0.06, "|", "#41a5b4", "clipped"),
        (record.skipped, 0.08, "v", draw.FAINT, "update skipped"),
        (norm == 0, 0.08, "o", COLOURS[State.ZERO], "total norm is zero"),
        (
            ~np.isfinite(norm),
            0.9,
            "X",
            COLOURS[State.NONFINITE],
            f"total is {WORDS[State.NONFINITE]}",
        ),
    ):
        handles += _marks(ax, record.steps[where], height, marker, colour, label)
    return handles


def loss(ax: Axes, record: Record) -> None:
    """The loss, on a log axis where a linear one would flatten most of it."""
    finite = np.isfinite(record.loss)
    values = np.where(finite, record.loss.clip(-1e100, 1e100), np.nan)
    _curves(ax, record, values, "loss")
    if np.isnan(record.loss).all():
        draw.say(
            ax, "no loss was given" + ", or it was NaN" * np.isnan(record.total_norm).any().item()
        )
        return
    known = values[finite]
    if known.size and known.min() > 0 and known.max() > 100 * known.min():
        _log_scale(ax, draw.drawable(known))
    else:
        ax.yaxis.set_major_locator(MaxNLocator(3))
        ax.yaxis.set_major_formatter("{x:.6g}")
    # NaN also stands for a loss that was not given, so only a NaN gradient confirms it.
    broken = np.isinf(record.loss) | ~finite & ~np.isfinite(record.total_norm)
    _marks(ax, record.steps[broken], 0.9, "X", COLOURS[State.NONFINITE], "")


def _curves(ax: Axes, record: Record, values: np.ndarray, name: str) -> list[Artist]:
    """One line for each optimizer, since their norms and losses are different quantities."""
    optimizers = np.unique(record.optimizer_index)
    lines: list[Artist] = []
    for turn, optimizer in enumerate(optimizers):
        own = record.optimizer_index == optimizer
        steps, line = record.steps[own], values[own]
        if len(steps) > 2 * _MOST_POINTS:
            starts = windows(steps, _MOST_POINTS).starts
            extremes = np.fmin.reduceat(line, starts), np.fmax.reduceat(line, starts)
            steps, line = steps[starts].repeat(2), np.column_stack(extremes).ravel()
        # A point between two gaps has no line to it.
        gaps = np.isnan([np.nan, *line, np.nan])
        alone = list(np.flatnonzero(gaps[:-2] & gaps[2:]))
        colour, label = _LINES[turn % len(_LINES)], f"optimizer {optimizer}"
        lines += ax.plot(steps, line, ".-", markevery=alone, lw=0.9, color=colour, label=label)
    ax.set_ylabel(name, rotation=0, ha="right", va="center", fontsize=9)
    ax.tick_params(labelbottom=False, labelsize=8)
    return lines if len(lines) > 1 else []


def _log_scale(ax: Axes, values: np.ndarray) -> None:
    low, high = draw.decades(values, least=1)
    margin = 0.12 * (high - low)
    ax.set_ylim(10 ** (low - margin), 10 ** (high + margin))
    ax.set_yscale("log")
    draw.set_ticks(ax.yaxis, {} if np.isnan(values).all() else draw.powers(low, high, most=4))


def _marks(
    ax: Axes, steps: np.ndarray, height: float, marker: str, colour: str, label: str
) -> list[Artist]:
    if not len(steps):
        return []
    steps = steps[windows(steps, _MOST_POINTS).starts]
    marks = Line2D(steps, [height] * len(steps), marker=marker, ls="", ms=5, color=colour)
    marks.set(transform=ax.get_xaxis_transform(), label=label, clip_on=False)
    return [ax.add_artist(marks)]


def events(panels: list[Axes], record: Record) -> None:
    """A dashed line where each finding began, named over the first panel."""
    top = panels[0]
    left, right = top.get_xlim()
    found = [(finding.step, plain(finding.kind)) for finding in record.findings]
    found.sort(key=lambda event: event[0])
    if record.stop_reason:
        found.append((int(record.steps[-1]), "stopped"))
    places = np.clip([(step - left) / (right - left) for step, _ in found], 0, 1)
    for ax in panels:
        ax.vlines(places, 0, 1, transform=ax.transAxes, color=draw.ALARM, lw=0.9, ls="--")

    # A label starts at its line unless that would cross the edge. Labels that would touch are one.
    letter = _INCHES_PER_LETTER * top.figure.dpi / top.bbox.width
    labels: list[tuple[float, list[str]]] = []
    for place, (_, kind) in zip(places, found, strict=True):
        kinds = [kind]
        while True:
            place = max(0, min(place, 1 - letter * len(", ".join(kinds))))
            if not labels or labels[-1][0] + letter * len(", ".join(labels[-1][1])) < place:
                break
            place, earlier = labels.pop()
            kinds = list(dict.fromkeys(earlier + kinds))
        labels.append((place, kinds))
    for place, kinds in labels:
        text = shorten(", ".join(kinds), int(1 / letter) + 5)
        top.text(place, 1.06, text, transform=top.transAxes, color=draw.ALARM, **draw.LITERAL)
