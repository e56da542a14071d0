"""The Lightning callback, for both ``lightning.pytorch`` and ``pytorch_lightning``."""

from grad_plugins.lightning.callback import GradStatsCallback

GradStatsCallback.__module__ = __name__  # the path that LightningCLI configs and pickles carry

__all__ = ["GradStatsCallback"]
