"""Our numbers on the Trainer's loggers, at its cadence and on its step axis."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from grad_plugins.engine import Watcher
from grad_plugins.lightning.base import is_a
from grad_plugins.views import sinks


def _step(trainer: Any) -> int:
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def is_due(trainer: Any, within: int = 1) -> bool:
    """Whether one of the next ``within`` steps, counting this one, is a logging step."""
    every = trainer.log_every_n_steps
    due = every and (-(_step(trainer) + 1) % every < within or trainer.should_stop)
    return bool(due and trainer.loggers)


def _sinks(trainer: Any, step: int) -> Iterator[sinks.Sink]:
    for logger in trainer.loggers if trainer.is_global_zero else ():
        if is_a(logger, "TensorBoardLogger"):
            yield sinks.TensorBoard(logger.experiment, step)
        elif is_a(logger, "WandbLogger"):
            yield sinks.WeightsAndBiases(partial(logger.log_metrics, step=step))


def log_step(trainer: Any, watcher: Watcher) -> None:
    # Not through self.log, which builds a tensor and a metric for every key on every step.
    values, histograms = watcher.take_logs()
    for logger in trainer.loggers if values and trainer.is_global_zero else ():
        logger.log_metrics(dict(values), step=_step(trainer))
    for sink in _sinks(trainer, _step(trainer)) if histograms else ():
        sink.histograms(histograms)


def log_epoch(trainer: Any, watcher: Watcher) -> None:
    for sink in _sinks(trainer, max(_step(trainer) - 1, 0)) if watcher.logs_layers else ():
        sink.flow(watcher.record)
