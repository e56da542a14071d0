"""Runs wherever there is a GPU: `make gpu`."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from contract import Contract
from reference import assert_matches, assert_row
from runs import Module, Net, adamw, assert_same, batches, frozen, in_lightning, in_loop, line_of
from torch import nn

from grad_plugins import GradStats
from grad_plugins.measure.kernels import builder_for
from grad_plugins.measure.portable import PortableKernel
from grad_plugins.measure.reader import Reader
from grad_plugins.measure.sums import derive
from grad_plugins.metrics import GradStatsMetric

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
ON_GPU = {"accelerator": "cuda", "devices": 1}


def on_gpu(data):
    return [(x.cuda(), y.cuda()) for x, y in data]


class TestTriton(Contract):
    device, largest, floor = "cuda", 3_000_000, 1e-11

    def kernel(self, tensors):
        build = builder_for(tensors[0])
        assert build.__name__ == "CudaKernel"
        return build(tensors)


class TestPortable(Contract):
    device, kernel = "cuda", staticmethod(PortableKernel)


def test_fifty_million_elements_and_unusual_tensors():
    tensors = [
        torch.randn(50_000_000, device="cuda") + 0.01,
        torch.zeros(50_000_000, device="cuda", dtype=torch.float16),
        torch.eye(9, device="cuda").to_sparse(),
        torch.randn(90, device="cuda", dtype=torch.complex64),
        torch.randn(60, 70, device="cuda")[::2],
        torch._efficientzerotensor(5, device="cuda"),
        torch.randn(7),
    ]
    stats = derive(*Reader()(tensors))
    for row, tensor in enumerate(tensors):
        assert_matches({key: values[row] for key, values in stats.items()}, tensor.clone())


def test_one_launch_for_each_type_one_transfer_and_no_allocation():
    tensors = [
        torch.randn(n, device="cuda").to(t) for n in (5, 10**6) for t in (torch.half, torch.float)
    ]
    reader = Reader()
    reader(tensors)
    torch.cuda.reset_peak_memory_stats()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        reader(tensors)
    names = [event.name for event in profiler.events() if event.device_type.name == "CUDA"]
    assert names.count("chunk_sums") == 2 and len(names) == 3 and "DtoH" in names[-1]
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()


def test_the_loop_and_the_metric_match_the_cpu():
    net = Net(norm=True)
    on_cpu = in_loop(copy.deepcopy(net), batches(30, nan_at=[25]))
    record = in_loop(net.cuda(), on_gpu(batches(30, nan_at=[25])))
    for stat in ("norm", "update_ratio"):
        np.testing.assert_allclose(record[stat][:, 0], on_cpu[stat][:, 0], rtol=1e-3)
    assert record.stop_reason and net.encoder[1].running_mean.isfinite().all()
    net(torch.randn(4, 8).cuda()).sum().backward()
    norm = torch.cat([p.grad.flatten() for p in net.parameters()]).norm().item()
    assert GradStatsMetric().cuda()(net).item() == pytest.approx(norm, rel=1e-5)


def test_a_large_embedding_is_seen_to_move():
    model = nn.Embedding(400_000, 16).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    stats = GradStats(model, optimizer)
    model(torch.tensor([3, 99_999]).cuda()).sum().backward()
    stats.observe()
    optimizer.step()
    expected = (model.weight.grad.norm() / model.weight.norm()).item()
    assert stats.record["update_ratio"][0, 0] == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("fused", [False, True])
def test_lightning_in_float16(fused, tmp_path):
    from lightning.pytorch.loggers import TensorBoardLogger

    class Copying(Module):
        def on_after_backward(self):
            scale = self.trainer.precision_plugin.scaler.get_scale()
            seen.append({name: p.grad / scale for name, p in self.named_parameters()})

    seen, module = [], Copying(Net(norm=True), lambda p: adamw(p, fused=fused))
    record = in_lightning(
        module,
        batches(60, nan_at=range(40, 60)),
        options={"log_detail": "histograms"},
        logger=TensorBoardLogger(tmp_path),
        log_every_n_steps=10,
        precision="16-mixed",
        **ON_GPU,
    )
    assert_row(record, 30, seen[30])
    assert len(record.steps) == 45 and record.findings[0].cause.op == "input"
    assert all(value.isfinite().all() for value in module.state_dict().values())


@pytest.mark.parametrize("fault", ["floor", "detach", "sqrt"])
def test_causes_change_nothing(fault):
    states = []
    for explain in (False, True):
        torch.manual_seed(0)
        module, data = Module(Net(fault, norm=True, dropout=0.3)), batches(60, seven_at=[20])
        record = in_lightning(module, data, options={"explain": explain}, **ON_GPU)
        states.append([frozen(module), torch.cuda.get_rng_state()])
    assert_same(*states)
    assert record.findings[0].cause.lineno == line_of(f".{fault}(")


def test_lightning_fsdp_strategy_on_one_gpu():
    from lightning.pytorch.strategies import FSDPStrategy

    class Wrapped(Module):
        def configure_optimizers(self):
            return self.make_optimizer(self.trainer.model.parameters())

    net, strategy = Net(), FSDPStrategy(auto_wrap_policy={nn.Linear})
    alone = in_lightning(Module(copy.deepcopy(net)), batches(9, nan_at=[7]), **ON_GPU)
    settings = {"strategy": strategy, "use_distributed_sampler": False, **ON_GPU}
    record = in_lightning(Wrapped(net), batches(9, nan_at=[7]), **settings)
    torch.distributed.destroy_process_group()
    assert record.names == alone.names and record.stop_reason
    np.testing.assert_allclose(record["norm"], alone["norm"], rtol=1e-4)


@pytest.mark.parametrize("native", [True, False])
def test_fastai_in_float16(native):
    pytest.importorskip("fastai")
    from learners import learner

    net, data = Net(), batches(50)
    first = copy.deepcopy(net)
    F.cross_entropy(first(data[0][0]), data[0][1]).backward()
    learn = learner(data, net.cuda(), device=torch.device("cuda"))
    learn.to_fp16(init_scale=128.0) if native else learn.to_non_native_fp16(max_loss_scale=128.0)
    learn.fit(1)
    record = learn.grad_stats.record
    np.testing.assert_allclose(record["norm"][0], [p.grad.norm() for p in first.parameters()], 0.01)
    assert len(record.steps) == 50 and not record.findings and record["update_ratio"][0, 0] > 0
    learn.dls = learner(batches(60, nan_at=range(5, 60)), device=torch.device("cuda")).dls
    learn.fit(1)
    assert learn.grad_stats.record.stop_reason and all(p.isfinite().all() for p in net.parameters())
