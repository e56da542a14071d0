"""Measure, record, diagnose and decide; and when to trace and save."""

from grad_plugins.engine.core import Engine
from grad_plugins.engine.loop import GradStats
from grad_plugins.engine.watcher import Watcher

__all__ = ["Engine", "GradStats", "Watcher"]
