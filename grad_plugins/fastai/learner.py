"""What the callback needs to know about a Learner and its other callbacks."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from types import FrameType, SimpleNamespace
from typing import Any

import torch
from fastai.callback.fp16 import MixedPrecision, NonNativeMixedPrecision
from fastai.callback.tracker import SaveModelCallback
from fastai.callback.training import GradientAccumulation, GradientClip
from fastai.learner import Recorder
from fastai.optimizer import OptimWrapper
from fastai.torch_core import find_bs
from torch import Tensor, nn

from grad_plugins.engine.core import Clip
from grad_plugins.engine.replay import attributes_preserved
from grad_plugins.measure.inventory import PARALLEL
from grad_plugins.measure.scaling import scale_of
from grad_plugins.views import sinks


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
        self.optimizers: list[Any] = []
        self._stand_in = SimpleNamespace()
        self.follow()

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

    def follow(self) -> None:
        """Catch up with the learning rate, and with an optimizer that ``export`` has replaced."""
        optimizer = self._learn.opt
        if self._manual:  # the optimizer holds master copies, and backward fills the model's
            pairs = zip(self._manual.old_pgs, optimizer.hypers, strict=True)
            self._stand_in.param_groups = [{**hypers, "params": own} for own, hypers in pairs]
            optimizer = self._stand_in
        self.optimizers[:] = [optimizer.opt if isinstance(optimizer, OptimWrapper) else optimizer]

    def replay(self, batch: Any, _: int, mark_loss: Callable[[Tensor], None]) -> None:
        learn = self._learn
        # The callbacks that shape the prediction and the loss, without those that log them.
        shapers = [cb for cb in learn.cbs.sorted("order") if cb.order < Recorder.order]
        with ExitStack() as stack:
            stack.enter_context(attributes_preserved([learn, *shapers]))
            stack.enter_context(torch.enable_grad())
            precision = stack.enter_context(ExitStack())
            if self._native:  # its own hooks enter and leave autocast, which an error would upset
                precision.enter_context(self._native.autocast)
            learn.xb, learn.yb = batch
            learn.pred = learn.model(*learn.xb)
            for cb in shapers:
                cb("after_pred")
            learn.loss_grad = learn.loss_func(learn.pred, *learn.yb)
            learn.loss = learn.loss_grad.clone()
            for cb in shapers:
                if cb is not self._native:
                    cb("after_loss")
            precision.close()
            mark_loss(learn.loss_grad)
            learn.loss_grad.backward()


def disarm_saving(learn: Any, ruined: bool) -> None:
    """Keep SaveModelCallback from loading a file that this fit never wrote, or saving NaN."""
    for cb in learn.cbs:
        if not isinstance(cb, SaveModelCallback):
            continue
        if cb.at_end:
            cb.run = cb.run and not ruined
        elif cb.best is None or abs(cb.best) == float("inf") or cb.last_saved_path is None:
            cb.run = False


def if_loss_is_finite(accumulate: Callable[[Any], None], learn: Any) -> None:
    """One NaN in the smoothed loss would make ``train_loss`` NaN for the rest of the fit."""
    if learn.loss.isfinite().all():
        accumulate(learn)


def unwrapped(model: nn.Module) -> nn.Module:
    """The user's model, which ``distrib_ctx`` and ``parallel_ctx`` wrap anew for each fit."""
    return model.module if isinstance(model, PARALLEL) else model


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
