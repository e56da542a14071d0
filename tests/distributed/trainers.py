"""Lightning's strategies that start their own processes."""

import atexit
import copy
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher
from runs import FSDP2_ON_CPU, Module, Net, batches, in_lightning, loader, trainer
from torch.distributed.fsdp import fully_shard

from grad_plugins import Record
from grad_plugins.lightning import GradStatsCallback

# torch aborts a spawned worker that exits while a gloo thread has yet to free its last tensor
# (pytorch/pytorch#179291). On a busy machine that thread needs a moment.
atexit.register(time.sleep, 1)


class Halves(Module):
    def training_step(self, batch, index):
        part = slice(self.global_rank, None, self.trainer.world_size)
        return super().training_step([tensor[part] for tensor in batch], index)


class Sharded(Halves):
    def configure_model(self):
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


class ForkedModelParallel(ModelParallelStrategy):
    def _configure_launcher(self):
        self._launcher = _MultiProcessingLauncher(self, "fork")
        self._launcher.launch = partial_launch(self._launcher)


def partial_launch(launcher):
    """Shards cannot be copied back to the parent, so only run the workers."""
    launch = launcher.launch
    return lambda function, *args, trainer, **kwargs: launch(function, *args, **kwargs)


def on_two(module, data, strategy="ddp_fork", **settings):
    settings |= {"devices": 2, "use_distributed_sampler": False}
    return in_lightning(module, data, strategy=strategy, **settings)


def main(folder):
    torch.manual_seed(0)
    net, data = Net(), batches(26, nan_at=[24])  # the NaN is in rank 0's half only
    alone = in_lightning(Halves(copy.deepcopy(net)), data, accumulate_grad_batches=2)
    sharded = ForkedModelParallel(data_parallel_size=2, tensor_parallel_size=1)
    setups = [(Halves, "ddp_fork"), (Halves, "ddp_spawn")] + [(Sharded, sharded)] * FSDP2_ON_CPU
    for kind, strategy in setups:
        out = Path(tempfile.mkdtemp(dir=folder))
        module, options = kind(copy.deepcopy(net)), {"save_dir": out}
        record = on_two(module, data, strategy, accumulate_grad_batches=2, options=options)
        for name in ("norm", "std", "max_abs", "loss", "skipped"):
            np.testing.assert_allclose(record.arrays[name], alone.arrays[name], 1e-4, err_msg=name)
        assert record.names == alone.names and "several ranks" in str(record.findings[0])
        assert all(p.isfinite().all() for p in module.parameters())
        assert [path.name for path in out.glob("*.npz")] == ["record.npz"]

    record = on_two(Halves(Net("floor")), batches(40))
    assert record.findings[0].cause.op == "floor"

    module = Halves()
    watch = GradStatsCallback(include=module.net.classifier)
    for _ in range(2):
        trainer(watch, strategy="ddp_fork", devices=2).fit(module, loader(batches(6)))
    assert watch.record["norm"].shape == (6, 2)

    with pytest.raises(Exception, match="not used in producing the loss"):
        on_two(Halves(Net("detach")), batches(5), options={"save_dir": folder})
    (finding,) = Record.load(Path(folder, "record.npz")).findings
    assert finding.kind == "missing" and finding.parameters[0] == "net.encoder.0.weight"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
