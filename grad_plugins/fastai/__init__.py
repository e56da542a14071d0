"""The fastai callback."""

from importlib.util import find_spec

if not find_spec("fastai"):
    raise ModuleNotFoundError("grad_plugins.fastai needs fastai: pip install fastai", name="fastai")

from grad_plugins.fastai.callback import GradStatsCallback

GradStatsCallback.__module__ = __name__  # the path that exported learners carry

__all__ = ["GradStatsCallback"]
