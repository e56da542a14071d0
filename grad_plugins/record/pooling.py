"""Exact statistics of several parameters taken as one."""

from collections.abc import Mapping

import numpy as np


def pool(stats: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Reduce the last axis of every statistic, as if the gradients had been concatenated.

    Parameters without a gradient are left out; where none has one, the result is NaN.
    """
    present = stats["has_grad"]
    any_present = present.any(-1)
    size = np.where(present, stats["size"], 0)
    count = np.maximum(size.sum(-1), 1)

    def total(values: np.ndarray, where: np.ndarray = present) -> np.ndarray:
        return np.where(where.any(-1), values.sum(-1, where=where), np.nan)

    with np.errstate(all="ignore"):
        mean = total(size * stats["mean"]) / count
        spread = stats["std"] ** 2 + (stats["mean"] - mean[..., None]) ** 2
        sampled = ~np.isnan(stats["weight_norm"])
        weight_norm = np.sqrt(total(stats["weight_norm"] ** 2, sampled))
        change = stats["update_ratio"] * stats["weight_norm"]
        return {
            "norm": np.sqrt(total(stats["norm"] ** 2)),
            "mean": mean,
            "std": np.sqrt(total(size * spread) / count),
            "mean_abs": total(size * stats["mean_abs"]) / count,
            "max_abs": np.where(
                any_present, stats["max_abs"].max(-1, where=present, initial=0), np.nan
            ),
            "zero_fraction": total(size * stats["zero_fraction"]) / count,
            "nonfinite": total(stats["nonfinite"]),
            "has_grad": any_present,
            "update_ratio": np.sqrt(total(change**2, ~np.isnan(change))) / weight_norm,
            "weight_norm": weight_norm,
            "size": stats["size"].sum(-1),
            "trainable": stats["trainable"].any(-1),
        }
