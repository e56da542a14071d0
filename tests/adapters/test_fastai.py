import pickle
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from fastai.callback.core import Callback, CancelBatchException
from fastai.callback.schedule import fine_tune, lr_find  # noqa: F401  (patches the Learner)
from fastai.callback.tracker import SaveModelCallback
from fastai.callback.training import GradientAccumulation, GradientClip
from fastai.learner import load_learner
from fastai.optimizer import OptimWrapper
from learners import Before, CpuMixedPrecision, learner
from reference import assert_row
from runs import Net, assert_same, batches, frozen, gradients, line_of
from torch import nn

from grad_plugins.fastai import GradStatsCallback


def halves(net):
    return [list(net.encoder.parameters()), list(net.classifier.parameters())]


class Expecting(Callback):
    run_valid = False

    def __init__(self, data, window):
        self.source, self.window, self.expected = data, window, []

    def before_batch(self):
        if self.iter % self.window == 0:
            self.expected.append(gradients(self.model, self.source[self.iter :][: self.window]))


@pytest.mark.parametrize("window", [1, 3])
@pytest.mark.parametrize("extra", ["none", "clip", "scaler", "wrapper"])
def test_true_gradients(window, extra):
    data = batches(6)
    cbs = [Expecting(data, window), GradientAccumulation(16 * window)]
    cbs += {"clip": [GradientClip(1e-3)], "scaler": [CpuMixedPrecision(init_scale=512.0)]}.get(
        extra, []
    )
    wrapper = {"opt_func": partial(OptimWrapper, opt=torch.optim.AdamW)}
    learn = learner(data, cbs=cbs, **wrapper if extra == "wrapper" else {})
    learn.fit(1)
    record = learn.grad_stats.record
    assert list(record.steps) == list(range(6 // window))
    for row, expected in enumerate(cbs[0].expected):
        assert_row(record, row, expected)
    assert record.clipped.all() == (extra == "clip") and (record.lr == 0.01).all()
    assert 0.5 < record.loss[0] < 2


def test_routine_overflow():
    learn = learner(batches(30), cbs=[CpuMixedPrecision(init_scale=2.0**127)])
    learn.loss_func = lambda out, y: 1e3 * nn.functional.cross_entropy(out, y)
    learn.fit(1)
    record = learn.grad_stats.record
    assert record.skipped[0] and not record.skipped[-1] and len(record.steps) == 30
    assert not record.findings


def test_frozen_layers_are_not_dead_and_fine_tune_is_one_record():
    learn = learner(batches(60), splitter=halves)
    learn.fit(1)  # leaves zeros, not None, in what is frozen next
    learn.fine_tune(1)
    record = learn.grad_stats.record
    assert list(record["has_grad"][:, 0]) == [True] * 60 + [False] * 60 + [True] * 60
    assert not record.findings


def test_gan_learner():
    from fastai.vision.gan import GANLearner

    pairs = [(torch.randn(16, 4), x + 1) for x, _ in batches(130)]
    generator = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 8))
    critic = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
    watch = GradStatsCallback()
    learn = GANLearner.wgan(learner(pairs).dls, generator, critic, cbs=watch, show_img=False)
    learn.recorder.train_metrics, learn.recorder.valid_metrics = True, False
    learn.fit(1, 1e-3)
    has_grad = watch.record["has_grad"]
    assert len(has_grad) == 130 and (has_grad[:, 0] != has_grad[:, -1]).all()
    assert not watch.record.findings


def test_lr_find_validate_and_get_preds_leave_the_record_alone(capsys):
    learn = learner(batches(12))
    learn.fit(1)
    capsys.readouterr()
    before = learn.grad_stats.record
    learn.lr_find(show_plot=False, num_it=30)
    assert len(learn.validate()) == 1
    learn.get_preds()
    np.testing.assert_array_equal(learn.grad_stats.record["norm"], before["norm"])
    assert "grad_plugins" not in capsys.readouterr().out


def test_export_carries_settings_and_no_history(tmp_path):
    learn = learner(batches(4), options={"every_n_steps": 2}, path=tmp_path)
    sizes = []
    for epochs in (1, 50):
        learn.fit(epochs)
        learn.export()
        sizes.append((tmp_path / "export.pkl").stat().st_size)
    assert sizes[1] - sizes[0] < 1000 and len(learn.grad_stats.record.steps) == 102
    loaded = load_learner(tmp_path / "export.pkl")
    assert len(loaded.grad_stats.record.steps) == 0
    loaded.dls = learn.dls
    loaded.fit(1)
    assert list(loaded.grad_stats.record.steps) == [0, 2]


def test_a_version_1_export_opens():
    callback = pickle.loads((Path(__file__).parents[1] / "data/callback_v1.pkl").read_bytes())
    learn = learner(batches(6), cbs=[callback], watched=False)
    learn.fit(1)
    assert list(callback.record.steps) == [0, 3]


@pytest.mark.parametrize("extra", ["none", "clip", "accumulation", "wrapper"])
def test_a_stop_leaves_everything_as_before_the_bad_step(extra, capsys):
    before = Before(6)
    cbs = {"clip": [GradientClip(0.1)], "accumulation": [GradientAccumulation(48)]}.get(extra, [])
    wrapper = {"opt_func": partial(OptimWrapper, opt=torch.optim.AdamW)}
    data = batches(20, nan_at=[7 if extra == "accumulation" else 6])
    learn = learner(data, Net(norm=True), [before, *cbs], **wrapper if extra == "wrapper" else {})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        learn.fit(3)
    assert_same(before.now(), before.then)
    assert all(p.grad is None for p in learn.model.parameters())
    assert learn.grad_stats.record.skipped[-1] and "Stopped" in capsys.readouterr().out
    assert learn.grad_stats.record.findings[0].cause.op == "input"
    assert (
        "step" not in vars(learn.opt)
        and not {"_with_events", "_do_one_batch"} & vars(learn).keys()
        and not learn.metrics
    )


def test_lasting_nan_under_a_scaler():
    before, data = Before(4), batches(40, nan_at=range(4, 40))
    learn = learner(data, Net(norm=True), [before, CpuMixedPrecision(init_scale=512.0)])
    learn.fit(1)
    assert_same(before.now(), before.then)
    assert learn.grad_stats.record.stop_reason


@pytest.mark.parametrize("scaled", [False, True])
def test_skipping_equals_training_without_those_batches(scaled):
    class Loud(Callback):
        def after_loss(self):
            self.learn.loss_grad = self.loss_grad * (1e4 if self.x[0, 0] == 1e3 else 1)

    data, nets = batches(40, nan_at=[5], huge_at=[30]), []
    for kept in ([b for i, b in enumerate(data) if i not in (5, 30)], data):
        torch.manual_seed(0)
        nets.append(Net(norm=True))
        cbs = [Loud(), *[CpuMixedPrecision(init_scale=4.0)] * scaled]
        learn = learner(kept, nets[-1], cbs, {"skip_on": ("nonfinite", "spike")})
        learn.fit(1)
    assert np.flatnonzero(learn.grad_stats.record.skipped).tolist() == [5, 30]
    assert_same(*frozen(*nets))


@pytest.mark.parametrize("order", [0, 20])
@pytest.mark.parametrize("how", ["repair", "cancel"])
def test_a_user_who_repairs_gradients_keeps_training(order, how):
    def mend(self):
        if not all(p.grad.isfinite().all() for p in self.model.parameters()):
            for p in self.model.parameters():
                p.grad.nan_to_num_()
            if how == "cancel":
                self.opt.zero_grad()
                raise CancelBatchException

    mender = type("Mend", (Callback,), {"order": order, "before_step": mend})()
    learn = learner(batches(12, seven_at=[4]), Net("sqrt"), [mender])
    learn.fit(1)
    record = learn.grad_stats.record
    assert len(record.steps) == 12 and not record.findings
    assert any("repaired" in note for note in record.notes)


def test_fine_tune_ends_at_a_stop_and_a_later_fit_trains():
    learn = learner(batches(9, nan_at=[3]), splitter=halves)
    learn.fine_tune(2)
    assert len(learn.grad_stats.record.steps) == 4 and learn.grad_stats.record.stop_reason
    learn.dls = learner(batches(9)).dls
    learn.fine_tune(1)
    assert len(learn.grad_stats.record.steps) == 22 and not learn.grad_stats.record.stop_reason


def test_stop_after_steps_counts_across_fine_tune():
    learn = learner(batches(9), options={"stop_after_steps": 12}, splitter=halves)
    learn.fine_tune(3)
    assert len(learn.grad_stats.record.steps) == 12 and not learn.grad_stats.record.skipped.any()


@pytest.mark.parametrize("earlier_run", [False, True])
def test_save_model_callback_neither_crashes_nor_loads_an_old_file(earlier_run, tmp_path):
    saver = SaveModelCallback()
    if earlier_run:
        learner(batches(5), path=tmp_path).fit(1, cbs=saver)
    before = Before(3)
    learn = learner(batches(9, nan_at=[3]), cbs=[before, saver], path=tmp_path)
    learn.fit(2)
    assert_same(before.now(), before.then)


def test_an_exception_in_a_traced_step_leaves_nothing_behind(tmp_path):
    class Crash(Callback):
        def after_pred(self):
            if self.iter == 30:
                raise KeyboardInterrupt

    learn = learner(batches(60), Net("floor"), [Crash()], {"save_dir": tmp_path / "out"})
    with pytest.raises(KeyboardInterrupt):
        learn.fit(1)
    assert not torch.overrides._get_current_function_mode_stack() and not learn.metrics
    saved = type(learn.grad_stats.record).load(tmp_path / "out/record.npz")
    assert len(saved.steps) == 30 and saved.findings[0].kind == "zero"


@pytest.mark.parametrize("fault", ["floor", "detach", "sqrt"])
def test_causes_change_nothing(fault):
    states = []
    for explain in (False, True):
        torch.manual_seed(0)
        net = Net(fault, norm=True, dropout=0.2)
        learn = learner(batches(60, seven_at=[20]), net, options={"explain": explain})
        learn.fit(1)
        states.append([frozen(net), torch.get_rng_state(), learn.recorder.losses])
    assert_same(*states)
    cause = learn.grad_stats.record.findings[0].cause
    assert (cause.op, cause.lineno) == (fault, line_of(f".{fault}("))


def test_a_replay_runs_the_users_loss_callbacks_and_leaves_their_state():
    class Penalty(Callback):
        def before_fit(self):
            self.seen = []

        def after_loss(self):
            self.seen.append(self.iter)
            self.learn.loss_grad += (self.pred[0, 0] * (self.x[0, 0] - 7)).abs().sqrt()

    learn = learner(batches(9, seven_at=[4]), cbs=[Penalty()])
    learn.fit(1)
    assert learn.grad_stats.record.findings[0].cause.op == "sqrt"
    assert learn.penalty.seen == [0, 1, 2, 3, 4]


def test_a_users_own_accumulation_gives_one_row_for_each_step():
    class EveryOther(Callback):
        order = 30

        def before_step(self):
            if self.iter % 2 == 0:
                raise CancelBatchException

    learn = learner(data := batches(6), cbs=[EveryOther()])
    expected = gradients(learn.model, data[:2], weight=1)
    learn.fit(1)
    assert len(learn.grad_stats.record.steps) == 3
    assert_row(learn.grad_stats.record, 0, expected)


@pytest.mark.parametrize("event", ["after_epoch", "before_fit"])
def test_an_exception_in_another_callback_ends_our_fit(event):
    def fail(self):
        raise RuntimeError("broken")

    learn = learner(batches(5))
    with pytest.raises(RuntimeError, match="broken"):
        learn.fit(2, cbs=type("Fail", (Callback,), {"order": 70, event: fail})())
    rows = len(learn.grad_stats.record.steps)
    assert len(learn.validate()) == 1
    learn.lr_find(show_plot=False, num_it=30)
    assert len(learn.grad_stats.record.steps) == rows


def test_nan_in_a_window_that_the_fit_leaves_open():
    learn = learner(batches(7, nan_at=[6]), Net(norm=True), [GradientAccumulation(48)])
    learn.fit(1)
    assert learn.grad_stats.record.findings[0].kind == "nonfinite"
    assert all(value.isfinite().all() for value in learn.model.state_dict().values())
    assert all(p.grad is None for p in learn.model.parameters())


def test_two_callbacks_for_one_fit():
    first, second = GradStatsCallback(), GradStatsCallback(include="*.bias")
    learn = learner(batches(5), watched=False)
    learn.fit(1, cbs=[first, second])
    learn.fit(1)
    np.testing.assert_array_equal(first.record["norm"][:, 1::2], second.record["norm"])
    assert "_with_events" not in vars(learn)


def test_an_export_during_a_fit_loads_clean(tmp_path):
    class Export(Callback):
        def after_epoch(self):
            self.learn.remove_cb(self).export()

    learn = learner(batches(5), cbs=[Export()], path=tmp_path)
    learn.fit(2)
    loaded = load_learner(tmp_path / "export.pkl")
    loaded.dls = learn.dls
    assert len(loaded.validate()) == 1 and len(learn.grad_stats.record.steps) == 10
