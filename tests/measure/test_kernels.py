import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from contract import Contract
from reference import assert_matches

from grad_plugins.measure.cpu import CpuKernel
from grad_plugins.measure.portable import PortableKernel
from grad_plugins.measure.reader import Reader
from grad_plugins.measure.sums import derive


class TestCpu(Contract):
    kernel = staticmethod(CpuKernel)


class TestPortable(Contract):
    kernel = staticmethod(PortableKernel)


class TestPortableWithoutFloat64(Contract):
    """As on Apple GPUs, where a mean that cancels keeps the rounding error of float32."""

    kernel = staticmethod(partial(PortableKernel, wide=torch.float32))
    dtypes = (torch.float16, torch.bfloat16, torch.float32)
    floor = 3e-7


def read(*tensors):
    stats = derive(*Reader()(tensors))
    return [{key: values[i] for key, values in stats.items()} for i in range(len(tensors))]


@pytest.mark.parametrize("kernel", [CpuKernel, PortableKernel])
def test_fifty_million_elements(kernel):
    torch.set_num_threads(2 if kernel is CpuKernel else 1)
    tile = torch.randn(50_000) + 0.01
    for part in (tile, torch.full_like(tile, 0.1)):
        whole = [part.repeat(1000)]
        found = {k: v[0] for k, v in derive(kernel(whole)(whole), np.ones(1, bool)).items()}
        found["norm"] /= 1000**0.5
        assert_matches(found, part)


def test_unusual_tensors():
    duplicates = torch.sparse_coo_tensor([[0, 0, 2]], [[3.0, 1], [4, -1], [1, 2]], (50, 2))
    tensors = [
        duplicates,
        torch.eye(9).to_sparse_csr(),
        torch.randn(300_000, dtype=torch.complex64) + (2 + 3j),
        torch.randn(40, dtype=torch.complex128).conj() * 1e-30,
        torch.randn(600, 700)[::2, 1::3],
        torch.randn(3, 400_000)[:, ::2],
        torch.randn(5).expand(4, 5),
        torch._efficientzerotensor(5),
    ]
    for found, tensor in zip(read(*tensors), tensors, strict=True):
        assert_matches(found, tensor.clone())
    assert not duplicates.is_coalesced()


def test_none_is_nan_and_not_zero():
    absent, present = read(None, torch.zeros(3))
    assert np.isnan(list(absent.values())).all()
    assert (present["norm"], present["zero_fraction"]) == (0, 1)


def test_a_changed_type_size_or_layout_is_noticed():
    reader = Reader()
    x = torch.randn(64, 64)
    for tensor in (x, x.half(), x[:8], x[:, :8], x[:, ::8], x.to_sparse(), x.double(), x):
        assert_matches({k: v[0] for k, v in derive(*reader([tensor])).items()}, tensor)


def test_portable_kernel_makes_one_transfer(monkeypatch):
    tensors = [torch.randn(n) for n in (5, 5, 70, 400_000)] + [torch.randn(9).half()]
    calls = []
    for name in ("cpu", "item", "tolist", "__bool__", "__float__"):
        original = getattr(torch.Tensor, name)
        monkeypatch.setattr(
            torch.Tensor, name, lambda t, n=name, f=original: calls.append(n) or f(t)
        )
    PortableKernel(tensors)(tensors)
    assert calls == ["cpu"]


def python(code, **environment):
    done = subprocess.run(
        [sys.executable, *code], env=os.environ | environment, capture_output=True, timeout=300
    )
    assert done.returncode == 0, (done.stdout + done.stderr).decode()
    return done.stdout.decode()


THREADS = """
import os, signal, numba, torch
from grad_plugins.measure.reader import Reader
x = [torch.ones(2_000_000)]
def threads(): return len(os.listdir("/proc/self/task"))
torch.set_num_threads(1)
Reader()([torch.ones(1)])
before = threads()
Reader()(x)
assert torch.get_num_threads() == 1 and threads() == before
def in_child(check):
    if os.fork() == 0:
        signal.alarm(60)
        os._exit(0 if check() else 1)
    assert os.wait()[1] == 0
in_child(lambda: numba.njit(parallel=True)(lambda a: a.sum())(x[0].numpy()) == 2e6)
torch.set_num_threads(2)
x[0].sum()
before = threads()
Reader()(x)
assert torch.get_num_threads() == 2 and threads() == before
in_child(lambda: Reader()(x)[0][0, 1] == 2e6)
print("fine")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_threads_are_left_alone_and_forks_work():
    assert "fine" in python(["-c", THREADS], OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")


def test_triton_kernel_under_the_interpreter():
    pytest.importorskip("triton")
    # The interpreter is chosen when Triton is imported, so this needs a process of its own.
    file = Path(__file__).with_name("interpreted.py")
    command = ["-m", "pytest", "-q", "-p", "no:cacheprovider", str(file)]
    assert "passed" in python(command, TRITON_INTERPRET="1")


@pytest.mark.parametrize("capability", [80, 90])
def test_triton_kernel_compiles_with_wide_loads(capability):
    triton = pytest.importorskip("triton", "3.3")
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from grad_plugins.measure import cuda

    for kind in cuda.TYPES.values():
        constants = {"TYPE": kind, "ALIGN": 16, "BLOCK": cuda.BLOCK}
        signature = {"addresses": "*i64", "plan": "*i64", "out": "*fp64"}
        source = ASTSource(
            cuda.chunk_sums, signature | dict.fromkeys(constants, "constexpr"), constants
        )
        target = GPUTarget("cuda", capability, 32)
        built = triton.compile(source, target=target, options={"num_warps": cuda.WARPS})
        assert built.asm["cubin"]
        assert "ld.global.v" in built.asm["ptx"]


@pytest.mark.parametrize("fault", ["could not be built", "disagrees"])
def test_a_bad_triton_kernel_gives_way_to_the_portable_one(fault, monkeypatch):
    pytest.importorskip("triton")
    from grad_plugins import GradientWarning
    from grad_plugins.measure import cuda, kernels

    def broken(tensors):
        if fault == "disagrees":
            return lambda tensors: PortableKernel(tensors)(tensors) * 1.01
        raise RuntimeError("no compiler")

    monkeypatch.setattr(cuda, "CudaKernel", broken)
    monkeypatch.setattr(kernels, "_distrusted", set())
    check = kernels.checked_cuda.__wrapped__
    with pytest.warns(GradientWarning, match=fault) as caught:
        assert check(torch.device("cpu"), torch.float32) is PortableKernel
        assert check(torch.device("cpu"), torch.float16) is PortableKernel
    assert len(caught) == 1
