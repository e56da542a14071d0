"""The kernels' contract, and every statistic that is derived from it.

A kernel is built for a list of tensors. Called with tensors of the same types, sizes and layouts,
it returns a float64 table: a row for each tensor, and the columns below.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

COUNT = 0  # elements
TOTAL = 1  # sum of x
ABSOLUTE = 2  # sum of |x|
SQUARE = 3  # sum of |x|^2
SPREAD = 4  # sum of |x - mean|^2, which SQUARE cannot give when the mean dwarfs the deviation
ZEROS = 5  # elements equal to 0
NONFINITE = 6  # elements that are NaN or infinite
PEAK = 7  # largest |x|
COLUMNS = 8

Kernel = Callable[[Sequence["Tensor"]], np.ndarray]


def chunk(sizes: Sequence[int], length: int) -> tuple[np.ndarray, np.ndarray]:
    """Cut tensors into chunks: rows of (tensor, offset, elements), and each tensor's first row."""
    counts = np.asarray(sizes, np.int64)
    pieces = np.maximum(-(-counts // length), 1)
    starts = np.cumsum(pieces) - pieces
    owner = np.repeat(np.arange(len(counts)), pieces)
    offset = (np.arange(len(owner)) - starts[owner]) * length
    return np.stack([owner, offset, np.minimum(counts[owner] - offset, length)], 1), starts


def merge(parts: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Join runs of rows, each beginning at one of ``starts``, into one row each."""
    whole = np.zeros((len(starts), COLUMNS))
    _compiled_merge()(parts, starts.astype(np.int64, copy=False), whole)
    return whole


@cache
def _compiled_merge() -> Callable[[np.ndarray, np.ndarray, np.ndarray], None]:
    from grad_plugins.measure.cpu_code import merge_into

    return merge_into


def mean(table: np.ndarray) -> np.ndarray:
    """The mean of each row's tensor; 0 for an empty one."""
    return table[..., TOTAL] / np.maximum(table[..., COUNT], 1)


def unscale(table: np.ndarray, scale: float) -> None:
    """Turn the sums of scaled gradients into those of the true ones, in place."""
    factor = 1 / scale
    table[:, [TOTAL, ABSOLUTE, PEAK]] *= factor
    table[:, [SQUARE, SPREAD]] *= factor * factor


@np.errstate(all="ignore")
def derive(table: np.ndarray, present: np.ndarray) -> dict[str, np.ndarray]:
    """The gradient statistics for any stack of rows; NaN where ``present`` is false."""
    table = np.where(present[..., None], table, np.nan)
    count = np.maximum(table[..., COUNT], 1)
    return {
        "norm": np.sqrt(table[..., SQUARE]),
        "mean": mean(table),
        "std": np.sqrt(table[..., SPREAD] / count),
        "mean_abs": table[..., ABSOLUTE] / count,
        "max_abs": table[..., PEAK],
        "zero_fraction": table[..., ZEROS] / count,
        "nonfinite": table[..., NONFINITE],
    }
