"""One statistic of every layer over the run."""

from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, LogNorm, Normalize, SymLogNorm
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator
from mpl_toolkits.axes_grid1 import make_axes_locatable

from grad_plugins.options import check_choice
from grad_plugins.record import Record
from grad_plugins.record.record import STATS
from grad_plugins.views.layers import Depth, Globs, blamed, choose, merge
from grad_plugins.views.plots import curves
from grad_plugins.views.plots import figure as draw
from grad_plugins.views.readings import COLOURS, FAULTS, WORDS, State
from grad_plugins.views.timeline import Timeline, timeline, windows

# Every cell keeps a pixel or more, so that drawing never drops a fault.
_MOST_BANDS, _MOST_WINDOWS = 160, 300
_SHADES = ListedColormap(colormaps["YlGnBu"](np.linspace(0.12, 1, 256)))
_SHARES = ("zero_fraction", "has_grad", "trainable")


def plot_history(
    record: Record,
    stat: str = "norm",
    *,
    layers: Globs = None,
    only: str | None = None,
    depth: Depth = "layer",
    ax: Axes | None = None,
) -> Figure:
    """A layer-by-step heat map of one statistic, under the total norm and the loss.

    No gradient, zero, and NaN or inf each have a colour outside the scale. A dashed line marks
    where each finding began. Use ``savefig(path)`` or ``show()`` on the result.

    Args:
        record: What a run measured.
        stat: Any statistic of ``record[stat]``.
        layers: Names or globs of the modules to show. Default: all.
        only: "weight" or "bias", to leave the other kind out.
        depth: One row per "layer", per "parameter", or per module this many levels down.
        ax: Axes for the heat map; the other panels take part of their room. Default: a new figure.
    """
    check_choice("stat", stat, list(STATS))
    chosen = choose(record.names, layers, only, depth)
    if not (chosen and len(record.steps)):
        return draw.nothing(ax)
    figure, ax = draw.axes(ax, min(5 + 0.15 * len(chosen), 10))
    tall = ax.bbox.height / figure.dpi
    panel = min(0.85, tall / 5)
    share = 1 - (2 * panel + 0.3) / tall
    bands = merge(chosen, int(np.clip(share * ax.bbox.height / 3.5, 1, _MOST_BANDS)))
    spans = windows(record.steps, int(np.clip(ax.bbox.width / 2.5, 1, _MOST_WINDOWS)))
    cells = timeline(record, bands, stat).across_turns(record.optimizer_index).peaks(spans)

    room = make_axes_locatable(ax)
    loss_ax, norm_ax = (room.append_axes("top", panel, pad=0.1, sharex=ax) for _ in range(2))
    start = record.steps[0] - 0.5
    extent = (start, start + spans.width * len(spans.nearest), len(bands) - 0.5, -0.5)
    handles = _heat_map(ax, room.append_axes("right", 0.14, pad=0.1), cells, stat, extent)
    handles += curves.total_norm(norm_ax, record)
    curves.loss(loss_ax, record)
    margin = 0.006 * (extent[1] - start)
    ax.set_xlim(start - margin, extent[1] + margin)
    curves.events([norm_ax, loss_ax], record)

    draw.label_layers(ax, bands, blamed(record.names, bands, record.findings), share)
    ax.xaxis.set_major_locator(
        MaxNLocator("auto", integer=True, min_n_ticks=1, steps=[1, 2, 5, 10])
    )
    ax.xaxis.set_major_formatter("{x:,.0f}")
    ax.tick_params(labelsize=8)
    squeezed = f" (a cell shows the largest of {spans.width:,})" * (spans.width > 1)
    ax.set_xlabel(f"step{squeezed}", fontsize=9)
    if handles:
        draw.legend(ax, handles)
    draw.entitle(norm_ax, record, f"History of {stat} by layer{draw.of_role(only)}", pad=18)
    return figure


def _heat_map(ax: Axes, bar: Axes, cells: Timeline, stat: str, extent: Any) -> list[Artist]:
    values = cells.values
    scale, shades, ticks = _scale(values, stat)
    shown = values
    marks = np.where(cells.state == State.FINE, np.nan, cells.state)
    if isinstance(scale, LogNorm):
        shown = draw.drawable(values)
        marks[(values == 0) & (cells.state == State.FINE)] = State.ZERO
    place: dict[str, Any] = {"extent": extent, "aspect": "auto", "interpolation": "nearest"}
    image = ax.imshow(shown.T, shades, scale, origin="upper", **place)
    ax.figure.colorbar(image, bar).set_label(stat, **{**draw.LITERAL, "fontsize": 9})
    draw.set_ticks(bar.yaxis, ticks)

    # Two half rows for each band: a fault in only a part of a cell takes only its lower half.
    partial = np.isin(marks, FAULTS) & cells.fine & ~np.isnan(shown)
    halves = marks.T.repeat(2, axis=0)
    halves[::2][partial.T] = np.nan
    palette = ListedColormap([COLOURS[state] for state in State])
    ax.imshow(halves, palette, Normalize(-0.5, len(State) - 0.5), origin="upper", **place)
    ax.grid(False)

    handles: list[Artist] = [
        Patch(color=COLOURS[state], label=word)
        for state, word in WORDS.items()
        if (marks == state).any()
    ]
    if partial.any():
        handles.append(Patch(visible=False, label="half height: only in part"))
    if (np.isnan(marks) & np.isnan(shown)).any():
        handles.append(Patch(fill=False, edgecolor=draw.FAINT, label="not sampled"))
    return handles


def _scale(values: np.ndarray, stat: str) -> tuple[Normalize, Any, dict[float, str]]:
    """The colour scale, its colours and its ticks."""
    if stat in _SHARES:
        return Normalize(0, 1), _SHADES, {0: "0", 0.5: "0.5", 1: "1"}
    low, high = draw.decades(draw.drawable(np.abs(values)), least=2)
    if stat == "nonfinite":
        return Normalize(0, 10.0**high), _SHADES, {0: "0", 10.0**high: f"1e{high}"}
    if stat == "mean":
        low = max(low, high - 4)
        above = draw.powers(low + 1, high, most=4)
        ticks = {0: "0", **above, **{-value: f"-{text}" for value, text in above.items()}}
        return SymLogNorm(10.0**low, vmin=-(10.0**high), vmax=10.0**high), "BrBG", ticks
    return LogNorm(10.0**low, 10.0**high), _SHADES, draw.powers(low, high, most=8)
