"""What observe() records, for every kind of parameter."""

import copy
import tracemalloc
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from reference import STATS, assert_row
from runs import Net, adamw, batches, in_loop, sgd
from torch import nn

from grad_plugins import GradientWarning, GradStats, Thresholds, Verdict


def named_gradients(model):
    return {n: p.grad.clone() for n, p in model.named_parameters() if p.grad is not None}


def step(stats, model, optimizer, x):
    loss = model(x).abs().square().mean()
    loss.backward()
    expected = named_gradients(model)
    assert stats.observe(loss) == Verdict()
    optimizer.step()
    optimizer.zero_grad()
    return expected


def tied():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    model[1].weight = model[0].weight
    return model


MODELS = {
    "tied": (tied, lambda: torch.randn(4, 8)),
    "lazy": (
        lambda: nn.Sequential(nn.LazyLinear(5), nn.LazyBatchNorm1d()),
        lambda: torch.randn(4, 8),
    ),
    "parametrized": (
        lambda: nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(8, 3))),
        lambda: torch.randn(4, 8),
    ),
    "sparse": (lambda: nn.Embedding(900, 4, sparse=True), lambda: torch.tensor([1, 1, 700])),
    "complex": (
        lambda: nn.Linear(8, 3, dtype=torch.complex64),
        lambda: torch.randn(4, 8, dtype=torch.complex64),
    ),
    "channels_last": (
        lambda: nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last),
        lambda: torch.randn(2, 3, 5, 5),
    ),
}


@pytest.mark.parametrize("kind", MODELS)
def test_kinds_of_parameter(kind):
    build, draw = MODELS[kind]
    model = build()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    stats = GradStats(model, optimizer)
    expected = [step(stats, model, optimizer, draw()) for _ in range(3)]
    record = stats.record
    assert record.names == [name for name, _ in model.named_parameters()]
    for row, gradients in enumerate(expected):
        assert_row(record, row, gradients, floor=1e-9)
    assert np.nanmax(record["update_ratio"][0]) > 0


def test_no_gradient_is_nan_and_an_empty_one_is_harmless():
    model = nn.ParameterDict({"a": torch.ones(2), "b": torch.ones(2), "c": torch.ones(0)})
    stats = GradStats(model)
    (model["a"].sum() + model["c"].sum()).backward()
    stats.observe()
    record = stats.record
    assert record["has_grad"][0].tolist() == [True, False, True]
    assert all(np.isnan(record[stat][0, 1]) and record[stat][0, 2] == 0 for stat in STATS)
    assert np.isnan(record.loss[0]) and np.isnan(record.lr[0])


def test_layers_frozen_replaced_and_added_mid_run():
    model, x = Net(), torch.randn(4, 8)
    optimizer = sgd(model.parameters())
    stats = GradStats(model, optimizer)
    expected = [step(stats, model, optimizer, x)]
    model.encoder.requires_grad_(False)
    model.encoder[0].bias.grad = torch.ones(16)  # stale
    expected.append(step(stats, model, optimizer, x))
    del expected[-1]["encoder.0.bias"]
    model.encoder.requires_grad_(True)
    model.encoder[1], model.classifier = nn.LayerNorm(16), nn.Linear(16, 5, bias=False)
    optimizer.add_param_group({"params": [*model.encoder[1].parameters(), model.classifier.weight]})
    expected.append(step(stats, model, optimizer, x))
    record = stats.record
    assert record.names == [n for n, _ in model.named_parameters()] + ["classifier.bias"]
    for row, gradients in enumerate(expected):
        assert_row(record, row, gradients)
        assert record["has_grad"][row].sum() == len(gradients)


@pytest.mark.parametrize("make", [sgd, adamw, lambda p: torch.optim.RMSprop(p, 0.01)])
def test_update_ratio_is_the_real_change(make):
    model = nn.Sequential(nn.Linear(8, 700), nn.Tanh(), nn.Linear(700, 700), nn.Linear(700, 2))
    optimizer = make(model.parameters())
    stats, true = GradStats(model, optimizer), []
    for _ in range(26):
        before = [p.detach().double() for p in model.parameters()]
        step(stats, model, optimizer, 0.1 * torch.randn(16, 8))
        pairs = zip(model.parameters(), before, strict=True)
        true.append([((p.detach() - old).norm() / old.norm()).item() for p, old in pairs])
        if len(true) == 1:  # known as soon as the step is over
            assert not np.isnan(stats.record["update_ratio"]).any()
    found = stats.record["update_ratio"]
    rows = np.flatnonzero(~np.isnan(found[:, 0]))
    assert len(rows) >= 3
    np.testing.assert_allclose(found[rows, :2], np.array(true)[rows, :2], rtol=1e-5)
    np.testing.assert_allclose(found[rows], np.array(true)[rows], rtol=0.05)


@pytest.mark.parametrize("sparse", [False, True])
def test_a_large_embedding_with_few_rows_in_use_is_seen_to_move(sparse):
    model = nn.Embedding(400_000, 16, sparse=sparse)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    stats, before = GradStats(model, optimizer), model.weight.detach().double()
    step(stats, model, optimizer, torch.tensor([3, 99_999, 250_001]))
    true = ((model.weight - before).norm() / before.norm()).item()
    assert stats.record["update_ratio"][0, 0] == pytest.approx(true, rel=0.02)


def test_extra_memory_is_small():
    from torch.profiler import profile

    model = nn.Sequential(*(nn.Linear(1500, 1500) for _ in range(10)))
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    in_loop(Net(), batches(1))
    tracemalloc.start()
    with profile(profile_memory=True) as profiler:
        stats = GradStats(model)
        for _ in range(3):
            stats.observe()
    in_numpy = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    in_torch = sum(max(event.self_cpu_memory_usage, 0) for event in profiler.events())
    assert 0 < in_numpy + in_torch < 16 * 2**20


def test_include_and_exclude_narrow_the_record_and_not_the_guard():
    everything = in_loop(copy.deepcopy(net := Net(norm=True)), batches(3))
    for options, names in [
        ({"include": "classifier"}, ["classifier.weight", "classifier.bias"]),
        ({"include": [nn.Linear], "exclude": "*.bias"}, ["encoder.0.weight", "classifier.weight"]),
    ]:
        record = in_loop(copy.deepcopy(net), batches(3), **options)
        assert record.names == names
        np.testing.assert_array_equal(record.total_norm, everything.total_norm)
    net = Net("sqrt")
    record = in_loop(net, batches(5, seven_at=[2]), exclude=net.encoder, every_n_steps=50)
    assert (
        record.steps.tolist() == [0, 2] and record.findings[0].parameters[0] == "encoder.0.weight"
    )


def test_total_norm_is_what_clipping_sees():
    net, outside = Net(), nn.Parameter(torch.tensor(2.0))
    owned = [outside, *net.classifier.parameters()]
    stats = GradStats(net, sgd(owned))
    (outside * net(torch.randn(4, 8)).sum()).backward()
    stats.observe()
    assert stats.record.total_norm[0] == pytest.approx(nn.utils.clip_grad_norm_(owned, 1).item())


@pytest.mark.parametrize("stop_on", [(), ("nonfinite",)])
def test_every_n_steps(stop_on):
    full = in_loop(copy.deepcopy(net := Net()), batches(22))
    record = in_loop(net, batches(22), every_n_steps=7, stop_on=stop_on)
    assert record.steps.tolist() == [0, 7, 14, 21]
    np.testing.assert_array_equal(record["norm"], full["norm"][::7])
    assert record["update_ratio"][0, 0] == full["update_ratio"][0, 0]


def test_a_scaler():
    net, scaler = Net(), torch.amp.GradScaler("cpu", init_scale=2.0**30)
    optimizer = sgd(net.parameters())
    stats, expected = GradStats(net, optimizer, keep_gradients="classifier.weight"), []
    for x, y in batches(25):
        with torch.autocast("cpu", torch.float16):
            loss = F.cross_entropy(net(x), y)
        scaler.scale(loss).backward()
        assert stats.observe(loss, scaler=scaler) == Verdict()
        scaler.unscale_(optimizer)
        expected.append(named_gradients(net))
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    record = stats.record
    assert record.skipped[0] and not record.findings
    assert_row(record, -1, expected[-1])
    np.testing.assert_allclose(
        record.gradients("classifier.weight")[-1], expected[-1]["classifier.weight"]
    )


def test_kept_gradients_stay_under_their_cap():
    record = in_loop(Net(), batches(9), keep_gradients="classifier.bias", max_gradient_bytes=40)
    assert record.gradient_steps("classifier.bias").tolist() == [6, 7, 8]
    norms = np.linalg.norm(record.gradients("classifier.bias"), axis=1)
    np.testing.assert_allclose(norms, record["norm"][6:, -1], rtol=1e-6)
    assert "max_gradient_bytes" in record.notes[0]
    with pytest.raises(KeyError, match="keep_gradients"):
        record.gradients("classifier.weight")


def test_optimizers_that_take_turns():
    net = Net()
    optimizers = [sgd(net.encoder.parameters()), sgd(net.classifier.parameters())]
    stats = GradStats(net, optimizers)
    for optimizer in optimizers:
        net(torch.randn(4, 8)).sum().backward()
        stats.observe(optimizer=optimizer)
    assert stats.record["has_grad"].tolist() == [[1, 1, 0, 0], [0, 0, 1, 1]]
    assert stats.record.optimizer_index.tolist() == [0, 1]


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("when", ["before backward", "after zero_grad", "once, later"])
@pytest.mark.parametrize("give_loss", [True, False])
def test_observing_at_the_wrong_time_warns_once(when, set_to_none, give_loss):
    net = Net()
    optimizer = sgd(net.parameters())
    stats = GradStats(net, optimizer)
    with pytest.warns(GradientWarning, match=r"before backward\(\) or after zero_grad") as caught:
        for index, (x, y) in enumerate(batches(60)):
            loss = F.cross_entropy(net(x), y)
            if when == "before backward":
                stats.observe(loss if give_loss else None)
            loss.backward()
            if when == "once, later":
                stats.observe(loss)
            optimizer.step()
            optimizer.zero_grad(set_to_none=set_to_none)
            if when == "after zero_grad" or (when == "once, later" and index == 20):
                assert stats.observe(loss if give_loss else None) == Verdict()
    assert len(caught) == 1 and not stats.record.findings
    assert len(stats.record.steps) == (60 if when == "once, later" else 0)


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("kind", ["zero", "missing"])
def test_gradients_that_really_are_absent_are_not_blamed_on_the_caller(kind, set_to_none):
    net = Net()
    optimizer = sgd(net.parameters())
    stats = GradStats(net, optimizer)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for x, _ in batches(60):
            out = net(x).round().sum()
            loss = out if kind == "zero" else out.detach().requires_grad_()
            optimizer.zero_grad(set_to_none=set_to_none)
            loss.backward()
            stats.observe(loss)
            optimizer.step()
    assert len(stats.record.steps) == 60 and [f.kind for f in stats.record.findings] == [kind]
    assert len(caught) == 1


def test_hand_assigned_zeros_are_recorded():
    net = Net()
    stats = GradStats(net)
    for parameter in net.parameters():
        parameter.grad = torch.zeros_like(parameter)
    stats.observe()
    assert (stats.record["zero_fraction"] == 1).all() and len(stats.record.steps) == 1


@pytest.mark.parametrize(
    "options, error, hint",
    [
        ({"stop_on": ["nan"]}, ValueError, "'nonfinite', 'dead_units'"),
        ({"skip_on": "zero"}, ValueError, "'nonfinite', 'spike'"),
        ({"every_n_steps": 0}, ValueError, "at least 1"),
        ({"every_n": 2}, TypeError, "every_n_steps"),
        ({"include": "clasifier.*"}, ValueError, "classifier.bias"),
        ({"include": nn.Conv2d}, ValueError, "Linear"),
        ({"exclude": "*"}, ValueError, "no parameter to record"),
        ({"include": 3}, TypeError, "globs"),
        ({"ignore": "vanishng"}, ValueError, "vanishing"),
        ({"keep_gradients": "*", "max_gradient_bytes": 9}, ValueError, "max_gradient_bytes"),
        ({"thresholds": 3}, TypeError, "Thresholds"),
    ],
)
def test_wrong_options_fail_at_once_with_the_remedy(options, error, hint):
    with pytest.raises(error, match=hint):
        GradStats(Net(), **options)


def test_wrong_thresholds_and_arguments():
    with pytest.raises(ValueError, match="dead_fraction"):
        Thresholds(dead_fraction=75)
    with pytest.raises(TypeError, match=r"nn\.Module"):
        GradStats(Net().parameters())
