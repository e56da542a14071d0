"""Gradient statistics in float64 NumPy, sharing no code with the package."""

import numpy as np
import torch

STATS = ("norm", "mean", "std", "mean_abs", "max_abs", "zero_fraction", "nonfinite")


def statistics(tensor):
    tensor = tensor.detach().cpu().to_dense().resolve_conj()
    x = tensor.to(torch.complex128 if tensor.is_complex() else torch.float64).numpy().ravel()
    size = np.abs(x)
    with np.errstate(all="ignore"):
        return {
            "norm": np.sqrt((size**2).sum()),
            "mean": x.mean().real,
            "std": x.std(),
            "mean_abs": size.mean(),
            "max_abs": size.max(),
            "zero_fraction": (x == 0).mean(),
            "nonfinite": (~np.isfinite(x)).sum(),
        }


def assert_matches(found, tensor, rtol=1e-5, floor=1e-12):
    """``floor`` allows for a mean or deviation that cancels to rounding error."""
    expected = statistics(tensor)
    for stat in STATS:
        atol = floor * expected["mean_abs"] if stat in ("mean", "std") else 0
        np.testing.assert_allclose(found[stat], expected[stat], rtol, atol, err_msg=stat)


def assert_row(record, row, gradients, rtol=1e-5, floor=1e-6):
    """Check one row of a record against a dictionary of whole gradients."""
    for name, gradient in gradients.items():
        column = record.names.index(name)
        assert record["has_grad"][row, column], name
        assert_matches({s: record[s][row, column] for s in STATS}, gradient, rtol, floor)
