"""What protects the weights: the decision to drop an update, and the buffers to put back."""

from grad_plugins.guard.buffers import Buffers
from grad_plugins.guard.policy import GO, NonFiniteWeightsError, Policy, Verdict

__all__ = ["GO", "Buffers", "NonFiniteWeightsError", "Policy", "Verdict"]
