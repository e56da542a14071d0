"""A plain loop has no hook before its forward pass, and may not be given the loss."""

import copy
import gc
import inspect
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from runs import Net, assert_same, batches, frozen, in_loop, sgd

from grad_plugins import GradStats, Record


def scaled_run(data, watched, init_scale):
    torch.manual_seed(0)
    net, scaler = Net(norm=True), torch.amp.GradScaler("cpu", init_scale=init_scale)
    optimizer = sgd(net.parameters())
    stats = GradStats(net, optimizer) if watched else None
    for x, y in data:
        with torch.autocast("cpu", torch.float16):
            loss = F.cross_entropy(net(x), y)
        scaler.scale(loss).backward()
        if watched:
            assert not stats.observe(scaler=scaler).skip
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert scaler.get_scale() < init_scale
    return net


def test_a_routine_overflow_without_a_loss_changes_nothing():
    assert_same(*(frozen(scaled_run(batches(12), watched, 2.0**22)) for watched in (True, False)))


def test_a_nan_forward_pass_without_a_loss_is_taken_back():
    net = scaled_run(batches(6, nan_at=[3]), True, 64.0)
    assert net.encoder[1].running_mean.isfinite().all()
    assert net.encoder[1].num_batches_tracked == 5


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("part", ["", "encoder", "encoder.1"])
def test_a_veto_keeps_the_buffers_that_were_just_loaded(part, assign):
    net, trained = Net(norm=True), Net(norm=True)
    trained(torch.randn(9, 8))
    stats = GradStats(net)
    state = trained.get_submodule(part).state_dict()
    assert not net.get_submodule(part).load_state_dict(state, assign=assign).missing_keys
    loaded = frozen(net)
    ((x, y),) = batches(1, nan_at=[0])
    F.cross_entropy(net(x), y).backward()
    assert stats.observe().skip
    assert_same(frozen(net), loaded)


def test_copies_of_a_watched_model_are_their_own():
    net = Net(norm=True)
    stats, before = GradStats(net), frozen(net)
    assert b"grad_plugins" not in pickle.dumps(net)
    for twin in (copy.deepcopy(net), pickle.loads(pickle.dumps(net))):
        twin.load_state_dict((other := Net(norm=True)).state_dict())
        assert_same(frozen(twin), frozen(other))
    assert_same(frozen(net), before)
    assert "assign" in inspect.signature(net.load_state_dict).parameters
    assert torch.jit.script(net.encoder)(torch.randn(2, 8)).shape == (2, 16)
    stats.finish()
    assert not any("load_state_dict" in vars(module) for module in net.modules())


def test_the_model_does_not_keep_its_watcher_alive():
    net = Net(norm=True)
    stats = weakref.ref(GradStats(net))
    gc.collect()
    assert stats() is None and "load_state_dict" not in vars(net)


def test_a_dropped_watcher_saves_its_run_and_frees_the_model(tmp_path):
    net = Net()
    in_loop(net, batches(7), save_dir=tmp_path)
    model = weakref.ref(net)
    del net
    gc.collect()
    assert model() is None and len(Record.load(tmp_path / "record.npz").steps) == 7
