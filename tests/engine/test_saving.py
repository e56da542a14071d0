import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from runs import Module, Net, assert_same, batches, in_lightning, in_loop
from torch import nn

from grad_plugins import GradientWarning, GradStats, Record
from grad_plugins.guard import buffers


def test_files_are_written_and_an_earlier_runs_are_kept(tmp_path):
    out = tmp_path / "a/b"
    in_lightning(Module(), batches(5), options={"save_dir": out})
    first = {path: path.read_bytes() for path in out.iterdir()}
    in_lightning(Module(), batches(7), options={"save_dir": out})
    assert {path.name for path in first} == {"record.npz", "report.html"}
    assert all(path.read_bytes() == data for path, data in first.items())
    assert len(Record.load(out / "record-2.npz").steps) == 7 and (out / "report-2.html").exists()


def test_nothing_is_written_without_save_dir(tmp_path):
    in_lightning(Module(), batches(5, nan_at=[3]))
    assert not list(tmp_path.iterdir())


def test_an_unwritable_folder_fails_before_training(tmp_path):
    (tmp_path / "file").touch()
    module = Module()
    with pytest.raises(OSError, match="save_dir"):
        in_lightning(module, batches(5), options={"save_dir": tmp_path / "file/out"})
    assert module.global_step == 0


def test_a_disk_that_fills_warns_once_and_training_goes_on(tmp_path, monkeypatch):
    def full(*args, **kwargs):
        raise OSError(28, "No space left on device")

    class Filling(Module):
        def on_train_batch_start(self, batch, index):
            monkeypatch.setattr("numpy.savez", full)

    with pytest.warns(GradientWarning, match="No space") as caught:
        record = in_lightning(Filling(), batches(40), options={"save_dir": tmp_path})
    assert len(record.steps) == 40 and sum(w.category is GradientWarning for w in caught) == 1


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_an_exception_leaves_the_whole_record(error, tmp_path):
    class Failing(Module):
        def on_train_batch_start(self, batch, index):
            if index == 17:
                raise error

    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises((error, SystemExit)):
        in_lightning(Failing(), batches(30), options={"save_dir": tmp_path})
    signal.signal(signal.SIGINT, handler)
    assert len(Record.load(tmp_path / "record.npz").steps) == 17


@pytest.mark.parametrize("ending, least", [("os.kill(os.getpid(), 9)", 150), ("1 / 0", 300)])
def test_a_plain_loop_that_dies_leaves_a_recent_record(ending, least, tmp_path):
    code = f"""
import os, torch, grad_plugins
model = torch.nn.Linear(2, 2)
stats = grad_plugins.GradStats(model, save_dir={str(tmp_path)!r})
for _ in range(300):
    model.zero_grad(); model(torch.randn(2)).sum().backward(); stats.observe()
{ending}
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode
    assert len(Record.load(Path(tmp_path, "record.npz")).steps) >= least


def test_buffers_past_the_cap_are_named_and_normalization_comes_first(monkeypatch):
    monkeypatch.setattr(buffers, "MAX_BYTES", 150)
    net = Net(norm=True)
    net.register_buffer("table", torch.zeros(10))
    record = in_loop(net, batches(5, nan_at=[3]))
    assert "too large to put back: table" in str(record.findings[0])
    assert net.encoder[1].running_var.isfinite().all() and net.encoder[1].num_batches_tracked == 3


def test_a_buffer_that_is_replaced_on_each_step_is_put_back():
    class Averaging(nn.Linear):
        def forward(self, x):
            self.average = 0.5 * self.average + 0.5 * x.mean()
            return super().forward(x)

    net = Averaging(8, 3)
    net.register_buffer("average", torch.tensor(0.0))
    assert in_loop(net, batches(5, nan_at=[3])).stop_reason and net.average.isfinite()


def test_buffers_that_appear_grow_or_are_cast():
    class Caching(nn.Linear):
        def forward(self, x):
            self.table = torch.zeros(len(self.table) + 1)
            self.level = x.mean() if self.level is None else self.level + x.mean()
            return super().forward(x)

    net = Caching(8, 3)
    net.register_buffer("table", torch.zeros(0))
    net.register_buffer("level", None)
    record = in_loop(net, batches(6, nan_at=[0, 3]), skip_on="nonfinite")
    assert record.skipped.sum() == 2 and len(net.table) == 6 and net.level.isfinite()

    net = Net(norm=True)
    stats = GradStats(net)
    net.double()(torch.full((4, 8), torch.nan).double()).sum().backward()
    assert stats.observe().skip
    assert_same(net.encoder[1].running_var, torch.ones(16).double())
