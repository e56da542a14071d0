"""What a GradScaler has done to the gradients."""

from typing import Any


def scale_of(scaler: Any) -> float | None:
    """The loss scale of a scaler that is in use."""
    return scaler.get_scale() if scaler is not None and scaler.is_enabled() else None


def is_unscaled(scaler: Any, optimizer: Any = None) -> bool:
    """Whether a scaler in use has already divided this optimizer's gradients, or any one's."""
    states = scaler._per_optimizer_states
    keys = states if optimizer is None else states.keys() & {id(optimizer)}
    return any(states[key]["stage"].name != "READY" for key in keys)
