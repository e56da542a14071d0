"""What an installed copy does, and the private names of other packages that we rely on."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from runs import Module, batches, loader, trainer

ROOT = Path(__file__).parents[1]


def python(code, **environment):
    done = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_importing_loads_nothing_heavy():
    heavy = "lightning pytorch_lightning fastai torchmetrics numba matplotlib rich jinja2 pandas"
    code = "import sys, torch; before = set(sys.modules); from grad_plugins import GradStats"
    loaded = python(f"{code}; print(*set(sys.modules) - before)").split()
    assert "grad_plugins.engine" in loaded and not set(heavy.split()) & set(loaded)


def test_each_adapter_needs_only_its_own_framework_and_says_what_to_install():
    said = python("""
import importlib, sys
sys.modules.update(dict.fromkeys(["lightning", "pytorch_lightning", "fastai", "torchmetrics"]))
for adapter in ("lightning", "fastai", "metrics"):
    try:
        importlib.import_module(f"grad_plugins.{adapter}")
    except ImportError as error:
        print(error)
del sys.modules["fastai"]
import grad_plugins.fastai
sys.modules["fastai"] = None
del sys.modules["pytorch_lightning"], sys.modules["torchmetrics"]
import grad_plugins.lightning
""")
    assert all(f"pip install {name}" in said for name in ("lightning", "fastai", "torchmetrics"))


def test_a_wheel_works_outside_the_checkout_with_nowhere_to_cache(tmp_path):
    from build import ProjectBuilder

    source = tmp_path / "source"
    shutil.copytree(ROOT / "grad_plugins", source / "grad_plugins")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    wheel = zipfile.ZipFile(ProjectBuilder(source).build("wheel", tmp_path))
    assert "grad_plugins/py.typed" in wheel.namelist()
    wheel.extractall(tmp_path / "site")
    # A file in the way stops even root from making these folders.
    (blocked := tmp_path / "site/grad_plugins/measure/__pycache__").touch()
    code = """
import torch, grad_plugins as g
model = torch.nn.Linear(2, 1, bias=False)
stats = g.GradStats(model)
model(torch.tensor([3.0, 4.0])).backward()
stats.observe()
print(g.__file__, stats.record.total_norm, g.write_report(stats.record, "report.html"))
"""
    said = python(code, PYTHONPATH=str(tmp_path / "site"), XDG_CACHE_HOME=str(blocked))
    assert str(tmp_path / "site") in said and "[5.]" in said


def test_private_names_of_lightning():
    fitter = trainer(accumulate_grad_batches=2)
    fitter.fit(Module(), loader(batches(4)))
    assert fitter.fit_loop.epoch_loop._batches_that_stepped == 2
    assert fitter.fit_loop._should_accumulate() is False
    assert fitter.lightning_module.optimizers()._optimizer is fitter.optimizers[0]


def test_private_names_of_fastai():
    import inspect

    from fastai.callback.fp16 import NonNativeMixedPrecision
    from fastai.callback.wandb import WandbCallback
    from fastai.learner import Learner

    for function, text in [
        (Learner._do_fit, "self._with_events(self._do_epoch, 'epoch'"),
        (Learner.one_batch, "self._do_one_batch"),
        (Learner._step, "self.opt.step()"),
        (Learner.validation_context, "self.lock"),
        (NonNativeMixedPrecision.before_fit, "self.old_pgs"),
        (WandbCallback.after_batch, "self._wandb_step += 1"),
    ]:
        assert text in inspect.getsource(function)


def test_private_names_of_torch():
    assert torch.ones(1)._post_accumulate_grad_hooks is None
    weight = torch.nn.Parameter(torch.ones(2))
    optimizer, scaler = torch.optim.Adam([weight], fused=True), torch.amp.GradScaler("cpu")
    assert optimizer._step_supports_amp_scaling
    scaler.scale(weight.sum()).backward()
    scaler.unscale_(optimizer)
    assert scaler._per_optimizer_states[id(optimizer)]["stage"].name == "UNSCALED"
    version = weight.grad._version
    optimizer.zero_grad(set_to_none=False)
    assert weight.grad._version == version + 1 and weight[:1]._base is weight
    assert {"_modules", "_parameters", "_buffers"} <= vars(torch.nn.Module()).keys()
    assert hasattr(torch.nn.parallel.DistributedDataParallel, "_get_ddp_logging_data")
    assert isinstance(weight.sum().grad_fn._sequence_nr(), int)


@pytest.mark.parametrize(
    "path",
    [
        "_C._autograd._get_sequence_nr",
        "_C.DisableTorchFunction",
        "_C._DisableTorchDispatch",
        "_C._is_fwd_grad_enabled",
        "_C._are_functorch_transforms_active",
        "overrides._get_current_function_mode_stack",
        "overrides._push_mode",
        "overrides._pop_mode",
        "nn.Module._call_impl",
        "utils._pytree.tree_leaves",
        "utils.checkpoint.CheckpointFunction",
    ],
)
def test_private_functions_of_torch(path):
    from operator import attrgetter

    assert callable(attrgetter(path)(torch))


def test_private_names_of_fsdp():
    import inspect

    from torch.distributed.fsdp import _common_utils, _flat_param, _init_utils

    assert _common_utils.FSDP_FLATTENED == "_fsdp_flattened"
    assert _common_utils.FSDP_WRAPPED_MODULE == "_fsdp_wrapped_module"
    assert "_is_flat_param" in inspect.getsource(_flat_param)
    assert "_inter_node_pg" in inspect.getsource(_init_utils)
