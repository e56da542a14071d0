"""The engine behind every entry: begin a step, read its gradient, and commit it."""

import uuid
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from grad_plugins.diagnose.diagnosis import Diagnosis
from grad_plugins.engine import state
from grad_plugins.engine.recorder import Recorder
from grad_plugins.engine.saving import Saver
from grad_plugins.guard import Buffers, Policy, Verdict
from grad_plugins.measure.meter import Meter
from grad_plugins.measure.reading import CHANGE, Reading
from grad_plugins.measure.sums import PEAK
from grad_plugins.options import Options
from grad_plugins.record import Record
from grad_plugins.record.findings import warn
from grad_plugins.record.names import describe

Clip = tuple[str, float]
"""How the framework clips: ("norm", largest L2 norm) or ("value", largest element)."""


class Engine:
    """One run's record, diagnosis and decisions. It outlives the fits that it is attached to."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self._meter: Meter | None = None
        self._buffers: Buffers | None = None
        self._model: weakref.ref[nn.Module] | None = None
        self._saver: Saver | None = None
        self._losses: list[float] = []
        self._loss: float | None = None
        self.reset()

    def reset(self) -> None:
        """Forget the run so far."""
        self.run_id = uuid.uuid4().hex
        self.step = 0
        self.recorder = Recorder(self.options)
        self.diagnosis = Diagnosis(self.options)
        self.policy = Policy(self.options)
        self.resumed = False
        self.last: Reading | None = None
        self.event: str | None = None  # what was special about the last step
        self.batch_index: int | None = None
        self._saver = self._saver if self.attached else None
        self._applied_at_start = 0

    def __getstate__(self) -> dict[str, Any]:
        detached = {"_meter": None, "_buffers": None, "_model": None}
        return {**vars(self), **detached}

    @property
    def meter(self) -> Meter:
        assert self._meter is not None, "the engine is not attached to a model"
        return self._meter

    @property
    def attached(self) -> bool:
        return self._meter is not None

    @property
    def record(self) -> Record:
        """Everything up to now. Later steps do not change it; ask again for those."""
        record = self.rows()
        record.findings = list(self.diagnosis.ledger.findings)
        record.notes = list(self.diagnosis.ledger.notes.values())
        record.stop_reason = self.policy.stop_reason
        record.kept = self.recorder.kept.stacked()
        return record

    def rows(self) -> Record:
        """The record's arrays alone."""
        if self._meter and (update := self._meter.peek()):
            self.recorder.add_update(*update)
        return self.recorder.record()

    def attach(self, model: nn.Module, optimizers: Sequence[Any], owner: nn.Module) -> None:
        """Begin a fit. ``owner`` is the user's module, which ``model`` is or wraps."""
        meter = Meter(model, optimizers, self.options)
        if self._model is not None and self._model() is not owner and not self.resumed:
            self.reset()  # another model is another run
        self.diagnosis.check_ignore([*meter.inventory.layout.names, *meter.strays.names])
        if self.options.save_dir is not None and meter.ranks.leader and self._saver is None:
            self._saver = Saver(self.options.save_dir)
        self._meter, self._model, self._losses = meter, weakref.ref(owner), []
        if not self.resumed:
            self.diagnosis.restart()
        self.policy.restart()
        self.resumed, self._applied_at_start = False, self.policy.applied
        self.recorder.follow(meter.inventory.layout)

    @property
    def measures(self) -> bool:
        """Whether the coming step's gradient is needed."""
        due = self.step % self.options.every_n_steps == 0
        return due or self.policy.watches_every_step or self.policy.over

    def begin(self) -> None:
        """Before a step's first forward pass: remember the buffers, in case it must be dropped."""
        self._loss = None
        self.meter.settle()
        self._remember_buffers()

    def _remember_buffers(self) -> None:
        if self.policy.stop_on or self.policy.skip_on:
            modules = self.meter.inventory.modules
            if self._buffers is None or self._buffers.modules is not modules:
                self._buffers = Buffers(modules)
            else:
                self._buffers.remember()

    def add_loss(self, loss: Tensor | float, factor: float = 1.0) -> None:
        """Give the loss of one backward pass. A step's loss is the mean of those given."""
        if isinstance(loss, Tensor):
            loss = (loss if loss.numel() == 1 else loss.detach().mean()).item()
        self._losses.append(float(loss.real) * factor)

    @property
    def has_loss(self) -> bool:
        """Whether a backward pass has run since the last commit."""
        return bool(self._losses)

    def read(self, scale: float | None = None, guarded: bool = True) -> None:
        """Measure what ``.grad`` holds. It decides nothing, so it may be repeated."""
        if self.measures:
            self.meter.read(scale, guarded)

    def commit(
        self,
        index: int | None = None,
        *,
        clip: Clip | None = None,
        dropped: bool = False,
        too_late: str | None = None,
    ) -> Verdict:
        """Record the latest read as one optimizer's step, and decide on it.

        Args:
            index: The optimizer that is about to step, or None for all.
            clip: The clipping that the framework will apply.
            dropped: The framework is not going to apply this update anyway.
            too_late: Why the update has been applied already, if it has.
        """
        if not self.measures:
            self.meter.settle()
            self.step += 1
            self._losses, self.event = [], None
            return self.policy.count()
        return self._decide(self._take(index), clip, dropped, too_late)

    def _take(self, index: int | None) -> Reading:
        if self._losses:
            self._loss, self._losses = sum(self._losses) / len(self._losses), []
        return self.meter.take(self.step, index, self._loss, self.diagnosis.reviews_next)

    def _decide(
        self, reading: Reading, clip: Clip | None, dropped: bool, too_late: str | None
    ) -> Verdict:
        self.step += 1
        self.last = reading
        self.recorder.follow(reading.layout)
        self.diagnosis.follow(reading.layout)
        event, lasting = self._diagnose(reading, too_late)
        self.event = event
        verdict = self.policy.judge(reading.stream, event, lasting)
        reading.skipped |= dropped or event == "overflow" or (verdict.skip and not too_late)
        if clip and not reading.skipped:
            size = (
                reading.table[reading.stepped, PEAK] if clip[0] == "value" else reading.total_norm
            )
            reading.clipped = bool(np.any(size > clip[1]))
        if event or verdict.skip:
            self._react(reading, event, verdict, too_late)
        due = reading.step % self.options.every_n_steps == 0
        if due or verdict.skip or event in ("spike", "nonfinite"):
            self._write(reading)
        if not reading.skipped and not verdict.skip:
            if due and not too_late:
                self.meter.sample(reading)
            verdict = self.policy.count()
        if self.diagnosis.ledger.fresh:
            self._found()
        if self._saver and (verdict.stop or self._saver.due(self.step)):
            self._saver.save(self.record, self.step)
        return verdict

    def _diagnose(self, reading: Reading, too_late: str | None) -> tuple[str | None, set[str]]:
        meter, diagnosis = self.meter, self.diagnosis
        if (unused := meter.unreduced()) is not None:
            diagnosis.unreduced(unused, reading.layout, reading.step)
        if reading.probed_step >= 0 and reading.probes is not None:
            self.recorder.add_update(reading.probed_step, reading.probes)
            # A forward pass can hide ruined weights, as a ReLU hides -inf.
            if np.isnan(reading.probes[:, CHANGE].sum()) and self.check_weights():
                return "ruined", set()
        if not reading.trainable.any():
            return None, set()
        if reading.nonfinite:
            if not too_late and meter.repaired(reading):
                diagnosis.repaired(reading)
                return None, set()
            ruined = list if too_late else meter.ruined_weights
            return diagnosis.not_finite(reading, self.batch_index, ruined, self._updated), set()
        event = diagnosis.finite(reading, self.batch_index)
        if not diagnosis.due:
            return event, set()
        lasting = diagnosis.review(meter.structure())
        meter.units.follow(list(diagnosis.units.following))
        return event, lasting

    @property
    def _updated(self) -> bool:
        return self.policy.applied > self._applied_at_start

    def _write(self, reading: Reading) -> None:
        self.recorder.add(reading)
        snapshot = self.meter.snapshot
        if snapshot and snapshot.kept:
            mine = {reading.layout.names[c] for c in np.flatnonzero(reading.trainable)}
            kept = self.recorder.kept
            kept.add(reading.step, {name: g for name, g in snapshot.kept.items() if name in mine})
            if kept.dropped:
                self.diagnosis.evidence.note(
                    "kept",
                    f"The kept gradients reached max_gradient_bytes at step {reading.step}. From "
                    "then on the oldest made room for the newest.",
                )

    def _react(
        self, reading: Reading, event: str | None, verdict: Verdict, too_late: str | None
    ) -> None:
        """Put the buffers back, and tell the finding what became of its update."""
        ledger = self.diagnosis.ledger
        bad_forward = event == "overflow" and (reading.bad_loss or not reading.loss_given)
        if self._buffers and ((verdict.skip and not too_late) or bad_forward):
            self._buffers.restore()
        if event == "spike" and not verdict.skip and "spike" in self.policy.skip_on:
            self.diagnosis.growth.trends[reading.stream].accept(reading.total_norm)
        if event == "nonfinite" and (too_late or not verdict.skip) and reading.scale is None:
            ledger.repeats["ruined"] = 1
        kind = verdict.kind or event
        if kind is None or (not verdict.skip and event != "nonfinite"):
            return
        outcome = self._outcome(event, verdict, too_late)
        found = ledger.active(kind)
        if found and event != "ruined":
            ledger.detail(found[-1], outcome, "The update ")
        if verdict.stop and not self.policy.stop_reason:
            names = list(found[-1].parameters) if found else reading.layout.names
            place = describe(names, reading.layout.names)
            self.policy.stop_reason = f"{kind} at step {reading.step}, in {place}. {outcome}"

    def _outcome(self, event: str | None, verdict: Verdict, too_late: str | None) -> str:
        if event == "ruined":
            return "The weights are already not finite, and cannot be saved by a veto."
        if too_late:
            return f"The update could not be vetoed, because {too_late}."
        if not verdict.skip:
            return "The update was not vetoed, since neither stop_on nor skip_on has 'nonfinite'."
        text = "The update was dropped, so the weights and the optimizer's state are as before it."
        if verdict.stop and verdict.kind in self.policy.skip_on and event == verdict.kind:
            text += " That is more in a row than max_consecutive_skips allows."
        if self._buffers and (left := self._buffers.left_out):
            text += f" These buffers were too large to put back: {describe(left, [''], most=20)}."
        return text

    def _found(self) -> None:
        """There are findings that the user has not heard of."""
        self.announce()

    def announce(self) -> None:
        ledger = self.diagnosis.ledger
        fresh, ledger.fresh = ledger.fresh, []
        self.recorder.history.marks += [step for f in fresh for step in (f.step, self.step - 1)]
        for finding in fresh if self.meter.ranks.leader else ():
            warn(str(finding))

    def check_weights(self) -> bool:
        """Whether the weights hold NaN or infinity. If so, that is reported."""
        ruined = self.meter.ruined_weights()
        if ruined:
            layout = self.meter.inventory.layout
            self.diagnosis.ruined(ruined, layout, max(self.step - 1, 0), self._updated)
        return bool(ruined)

    def stop_for_ruined_weights(self) -> bool:
        """Between steps: end the run if its weights are not finite and the guard is on."""
        if not self.check_weights():
            return False
        verdict = self.policy.judge(0, "ruined", ())
        if verdict.stop and not self.policy.stop_reason:
            found = self.diagnosis.ledger.active("nonfinite")
            self.policy.stop_reason = f"nonfinite: {found[-1].what if found else 'the weights'}"
        self.announce()
        return verdict.stop

    def detach(self, failed: bool = False) -> None:
        """End a fit: last findings, last files, and no hook or model left behind."""
        meter, diagnosis = self.meter, self.diagnosis
        try:
            diagnosis.growth.finish()
            if failed:  # a second backward through a tensor from __init__ usually raises
                diagnosis.strays(meter.structure(stale_after=2 if self.step > 1 else 1))
            else:
                diagnosis.review(meter.structure(), final=True)
                self.stop_for_ruined_weights()
            self._closing()
        finally:
            meter.release()
            if self._saver:
                record = self.record
                self._saver.save(record, self.step)
                self._saver.report(record)
            self._meter = self._buffers = None

    def _closing(self) -> None:
        self.announce()

    def state_dict(self) -> dict[str, Any]:
        """What a resumed run needs. ``torch.load(weights_only=True)`` reads it anywhere."""
        return state.pack(self)

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Go on from ``state_dict``: the same step count, history and findings."""
        state.unpack(self, saved)
