"""Event timing and Learner signals."""

from dataclasses import fields
from typing import Any, Literal

from fastai.callback.core import Callback, CancelFitException, CancelStepException
from fastai.learner import ValueMetric

from grad_plugins.engine import Watcher
from grad_plugins.engine.shadow import Shadows
from grad_plugins.fastai.learner import (
    Setup,
    disarm_saving,
    enclosing_fine_tune,
    if_loss_is_finite,
    trackers,
    unwrapped,
)
from grad_plugins.guard import Verdict
from grad_plugins.options import Options, check_names
from grad_plugins.record import Record

_EXPORT_VERSION = 1
_HISTOGRAM_STEPS = 50  # fastai's trackers log every batch, which is too often for histograms
_COLUMN = "grad_norm"


class _NormColumn(ValueMetric):
    """Present during a fit only, so that ``validate`` returns what it always did."""


def _own_metrics(learn: Any) -> list[Any]:
    return [metric for metric in learn.metrics if not isinstance(metric, _NormColumn)]


class _Fit:
    """What lasts for one fit. Kept apart, as a Callback shares attributes with its Learner."""

    def __init__(self, learn: Any) -> None:
        self.learn = learn
        self.setup: Setup
        self.loops, self.gate = Shadows(), Shadows()
        self.undecided = self.backward_cancelled = self.enough = False
        self.trackers = self.scaled = self.in_epoch = False


class GradStatsCallback(Callback):
    """Records every layer's gradient, says what is wrong with it, and guards the weights.

    Args:
        log_detail: "summary", "layers", "histograms" or None.
        explain: Whether to trace a step for the operation and line behind a finding.
        **options: The fields of ``grad_plugins.options.Options``.
    """

    order = 7  # after GradientAccumulation's gate; before unscaling and clipping
    run_valid = False

    def __init__(
        self,
        log_detail: Literal["summary", "layers", "histograms"] | None = "summary",
        explain: bool = True,
        **options: Any,
    ) -> None:
        check_names(options)
        self._set(_watcher=Watcher(Options(**options), log_detail, explain))
        self._set(_fit=None, _stopped_in=None)

    def _set(self, **values: Any) -> None:
        for name, value in values.items():  # Callback's own searches the Learner and the model
            object.__setattr__(self, name, value)

    @property
    def record(self) -> Record:
        """Everything up to now. Later steps do not change it; ask again for those."""
        return self._watcher.record

    def __getstate__(self) -> dict[str, Any]:
        """An exported learner carries the settings, and no history."""
        watcher = self._watcher
        options = {item.name: getattr(watcher.options, item.name) for item in fields(Options)}
        options["thresholds"] = vars(options["thresholds"])
        settings = {"log_detail": watcher.log_detail, "explain": watcher.explain, **options}
        return {"version": _EXPORT_VERSION, "learn": self.learn, "settings": settings}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] > _EXPORT_VERSION:
            raise ValueError("This learner was exported with a newer grad_plugins. Upgrade it.")
        GradStatsCallback.__init__(self, **state["settings"])
        self._set(learn=state["learn"])

    def before_fit(self) -> None:
        learn = self.learn
        if self._fit and self._fit.in_epoch:  # a callback is calling validate or get_preds
            return
        self._end(failed=True)
        if _own_metrics(learn) != list(learn.metrics):  # it was exported during a fit
            learn.metrics = _own_metrics(learn)
        # validate and get_preds send this event too, holding the Learner's lock.
        if learn.lock.locked() or hasattr(learn, "lr_finder") or not learn.opt:
            return
        self._set(_fit=_Fit(learn))
        # fastai has no event for an exception, nor one after every callback has altered the batch.
        self._fit.loops.cast(learn, "_with_events", self._with_events)
        self._fit.loops.cast(learn, "_do_one_batch", self._do_one_batch)
        if "nonfinite" in self._watcher.policy.skip_on and hasattr(learn, "recorder"):
            self._fit.loops.cast(learn.recorder.smooth_loss, "accumulate", if_loss_is_finite)
        if self._watcher.log_detail is not None:
            learn.metrics = [*learn.metrics, _NormColumn(self._mean_norm, _COLUMN)]

    def _mean_norm(self) -> float:
        return self._watcher.scalars.epoch_mean()

    def _with_events(self, hidden: Any, stage: Any, name: str, *args: Any) -> None:
        if name != "epoch":
            return hidden(stage, name, *args)
        fit = self._fit
        fit.in_epoch = True
        try:
            hidden(stage, name, *args)
        except BaseException as error:
            if not isinstance(error, CancelFitException):
                self._end(failed=True)
            raise
        finally:
            fit.in_epoch = False

    def _do_one_batch(self, hidden: Any) -> None:
        learn = self.learn
        if learn.training and self._watcher.attached:
            last = learn.iter + 1 == learn.n_iter and learn.epoch + 1 == learn.n_epoch
            self._watcher.begin_batch((learn.xb, learn.yb), learn.iter, last)
        hidden()

    def before_train(self) -> None:
        fit, watcher, learn = self._fit, self._watcher, self.learn
        if fit is None:
            return
        watcher.scalars.new_epoch()
        if watcher.attached:
            return
        if self._stopped_in is not None and self._stopped_in is enclosing_fine_tune():
            fit.enough = True
            raise CancelFitException
        self._set(_stopped_in=None)
        # Not before_fit: distributed and half-precision wrappers are put on after ours runs.
        fit.setup = Setup(learn)
        fit.trackers = watcher.log_detail is not None and any(True for _ in trackers(learn))
        watcher.start(learn.model, fit.setup.optimizers, unwrapped(learn.model), fit.setup.replay)

    def before_backward(self) -> None:
        if self._fit:
            self._watcher.before_backward(self.learn.loss_grad)

    def after_cancel_backward(self) -> None:
        if self._fit:
            self._fit.backward_cancelled = True

    def after_backward(self) -> None:
        fit, watcher = self._fit, self._watcher
        if fit is None:
            return
        watcher.end_trace()
        if not fit.backward_cancelled:
            watcher.add_loss(self.learn.loss)
        if fit.setup.window_closes():
            fit.setup.follow()
            scale, guarded = fit.setup.scale()
            fit.scaled = guarded and scale is not None
            watcher.read(scale, guarded)
            if fit.trackers and watcher.step % _HISTOGRAM_STEPS == 0:
                watcher.take_histograms(scale)
            fit.undecided = True

    def before_step(self) -> None:
        fit = self._fit
        if fit is None or not fit.undecided:
            return
        if fit.scaled and self._watcher.read_nonfinite:
            self._commit()  # the scaler is about to cancel this step
        else:
            # Later callbacks may yet repair the gradients or put the step off, so the decision
            # waits for the step itself.
            fit.gate.cast(self.learn.opt, "step", self._step)

    def _step(self, hidden: Any, *args: Any, **kwargs: Any) -> None:
        self._fit.gate.lift()
        if self._commit().skip:
            raise CancelStepException
        hidden(*args, **kwargs)

    def _commit(self, dropped: bool = False) -> Verdict:
        fit, watcher = self._fit, self._watcher
        fit.undecided = False
        verdict = watcher.commit(clip=fit.setup.clip, dropped=dropped)
        if verdict.stop and verdict.skip:
            watcher.end_batch()
            self._stop()
        fit.enough = verdict.stop
        return verdict

    def _stop(self) -> None:
        self._watcher.clear_vetoed()  # CancelFitException skips zero_grad
        self._set(_stopped_in=enclosing_fine_tune())
        raise CancelFitException

    def after_batch(self) -> None:
        fit, watcher = self._fit, self._watcher
        if fit is None:
            return
        fit.gate.lift()
        fit.backward_cancelled = False
        if fit.undecided and watcher.read_nonfinite:  # another callback cancelled the step
            self._commit(dropped=True)
        fit.undecided = False
        watcher.end_batch()
        if fit.trackers:
            values, histograms = watcher.take_logs()
            for sink in trackers(self.learn) if values else ():
                sink.scalars(values)
                if histograms:
                    sink.histograms(histograms)
        if fit.enough:
            self._stop()

    def after_train(self) -> None:
        fit, watcher = self._fit, self._watcher
        if fit is None or not watcher.attached:
            return
        self._drop_bad_window()  # its NaN would reach this epoch's checkpoint
        for sink in trackers(self.learn) if watcher.logs_layers else ():
            sink.flow(watcher.record)
        if fit.enough or watcher.stop_for_ruined_weights():  # before the epoch's checkpoint
            self._stop()

    def _drop_bad_window(self) -> None:
        if self._fit.setup.scale()[0] is None and self._watcher.drop_bad_window().stop:
            self._set(_stopped_in=enclosing_fine_tune())
            self._fit.enough = True

    def after_cancel_fit(self) -> None:
        fit, watcher = self._fit, self._watcher
        if fit and watcher.attached:
            self._drop_bad_window()  # TerminateOnNaNCallback does not wait for it to close
        if fit and watcher.policy.stop_reason:
            disarm_saving(self.learn, watcher.attached and watcher.check_weights())

    def after_fit(self) -> None:
        if not self.learn.lock.locked():
            self._end(failed=False)

    def _end(self, failed: bool) -> None:
        fit = self._fit
        if fit is None:
            return
        self._set(_fit=None)
        fit.gate.lift()
        fit.loops.lift()
        fit.learn.metrics = _own_metrics(fit.learn)
        self._watcher.finish(failed)
