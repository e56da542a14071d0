"""One forward and backward pass -> the operation and the source line to blame."""

from grad_plugins.trace.findings import explain
from grad_plugins.trace.profile import BackwardProfile, ProfileRow, backward_profile
from grad_plugins.trace.state import preserved
from grad_plugins.trace.tracer import TRACEABLE, Trace

__all__ = [
    "TRACEABLE",
    "BackwardProfile",
    "ProfileRow",
    "Trace",
    "backward_profile",
    "explain",
    "preserved",
]
