"""What the callback needs to know about a Learner and its other callbacks."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import FrameType, SimpleNamespace
from typing import Any

import torch
from fastai.callback.fp16 import MixedPrecision, NonNativeMixedPrecision
from fastai.callback.tracker import SaveModelCallback
from fastai.callback.training import GradientAccumulation, GradientClip
from fastai.optimizer import OptimWrapper
from fastai.torch_core import find_bs
from torch import Tensor

from grad_plugins.engine.core import Clip
from grad_plugins.engine.loop import scale_of
from grad_plugins.views import sinks

_BEFORE_LOGGING = 50  # the Recorder's order


class Setup:
    """The callbacks of one fit that change what ``.grad`` means."""

    def __init__(self, learn: Any) -> None:
        def find(kind: type) -> Any:
            return next((cb for cb in learn.cbs if isinstance(cb, kind)), None)

        self._learn = learn
        self._accumulation = find(GradientAccumulation)
        self._native = find(MixedPrecision)
        self._manual = find(NonNativeMixedPrecision)
        clipper = find(GradientClip)
        self.clip: Clip | None = None
        if clipper and clipper.norm_type in (2, float("inf")):
            self.clip = "norm" if clipper.norm_type == 2 else "value", clipper.max_norm
        self.optimizers = [self._optimizer()]

    def _optimizer(self) -> Any:
        optimizer = self._learn.opt
        if self._manual:  # the optimizer holds master copies, and backward fills the model's
            pairs = zip(self._manual.old_pgs, optimizer.hypers, strict=True)
            groups = [_LiveGroup(hypers, list(parameters)) for parameters, hypers in pairs]
            return SimpleNamespace(param_groups=groups)
        return optimizer.opt if isinstance(optimizer, OptimWrapper) else optimizer

    def window_closes(self) -> bool:
        counter = self._accumulation
        if counter is None or not counter.run:
            return True
        return counter.count + find_bs(self._learn.yb) >= counter.n_acc

    def scale(self) -> tuple[float | None, bool]:
        """The loss scale, and whether its owner skips a step that overflows."""
        if self._manual:
            return self._manual.loss_scale, self._manual.dynamic
        return scale_of(self._learn.scaler if self._native else None), True

    def replay(self, batch: Any, _: int, mark_loss: Callable[[Tensor], None]) -> None:
        learn = self._learn
        kept = {name: vars(learn)[name] for name in ("xb", "yb", "pred", "loss", "loss_grad")}
        # Mixed precision is applied here, since its hooks come in pairs that we do not run.
        shapers = [
            cb
            for cb in learn.cbs.sorted("order")
            if type(cb).__module__.startswith("fastai.")
            and cb.order < _BEFORE_LOGGING
            and cb not in (self._native, self._accumulation)
        ]
        autocast = self._native.autocast if self._native else torch.enable_grad()
        try:
            learn.xb, learn.yb = batch
            with torch.enable_grad(), autocast:
                learn.pred = learn.model(*learn.xb)
                for cb in [*shapers, *filter(None, [self._native])]:
                    cb("after_pred")
                learn.loss_grad = learn.loss_func(learn.pred, *learn.yb)
            mark_loss(learn.loss_grad)
            learn.loss_grad.backward()
        finally:
            vars(learn).update(kept)


class _LiveGroup(dict):
    """A parameter group whose learning rate follows the schedule."""

    def __init__(self, hypers: dict[str, Any], parameters: list[Tensor]) -> None:
        super().__init__(params=parameters)
        self.get = hypers.get  # type: ignore[method-assign, assignment]


def disarm_saving(learn: Any, ruined: bool) -> None:
    """Keep SaveModelCallback from loading a file that this fit never wrote, or saving NaN."""
    for cb in learn.cbs:
        if not isinstance(cb, SaveModelCallback):
            continue
        if cb.at_end:
            cb.run = cb.run and not ruined
        elif cb.best is None or abs(cb.best) == float("inf") or cb.last_saved_path is None:
            cb.run = False


def enclosing_fine_tune() -> FrameType | None:
    """The call of ``fine_tune`` that this fit is a phase of, if any."""
    frame: FrameType | None = sys._getframe()
    while frame and not (
        frame.f_code.co_name == "fine_tune" and frame.f_globals["__name__"].startswith("fastai.")
    ):
        frame = frame.f_back
    return frame


def trackers(learn: Any) -> Iterator[sinks.Sink]:
    """A sink for each attached TensorBoard or W&B callback, on its own step axis."""
    for cb in learn.cbs:
        kinds = {kind.__name__ for kind in type(cb).__mro__}
        if "TensorBoardCallback" in kinds and cb.run:
            yield sinks.TensorBoard(cb.writer, learn.train_iter)
        elif "WandbCallback" in kinds and cb.run:
            import wandb

            yield sinks.WeightsAndBiases(partial(wandb.log, step=cb._wandb_step + 1))
