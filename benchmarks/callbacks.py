"""Time spent in each entry during real training, beside the recipe in Lightning's docs."""

import contextlib
import io
import tempfile
from functools import partial
from importlib.util import find_spec

import lightning as L
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities import grad_norm
from models import MODELS, UNTUNED
from timing import Clock, arguments, header, row

from grad_plugins import GradStats
from grad_plugins.lightning import GradStatsCallback
from grad_plugins.metrics import GradStatsMetric

WARM_UP = 3
BATCH = (torch.zeros(1), torch.zeros(1))  # the models bring their own


def optimizer_for(model):
    return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=1e-3)


class Module(L.LightningModule):
    def __init__(self, built, clock):
        super().__init__()
        (self.net, self.loss_fn), self.clock = built, clock

    def training_step(self, batch, index):
        self.clock.total *= index > WARM_UP
        return self.loss_fn()

    def configure_optimizers(self):
        return optimizer_for(self.net)


def fit(module, callbacks, device, steps, **settings):
    with tempfile.TemporaryDirectory() as folder:
        L.Trainer(
            max_epochs=1,
            accelerator=device,
            callbacks=callbacks,
            logger=TensorBoardLogger(folder),
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            **{"devices": 1, **settings},
        ).fit(module, torch.utils.data.DataLoader([BATCH] * (WARM_UP + steps), batch_size=None))
    return module.clock.total / steps


def time_hooks(callback, names, clock):
    for name in names:
        vars(callback)[name] = clock.wrap(getattr(callback, name))
    return callback


def in_lightning(build, device, steps, settings=None, **options):
    clock = Clock()
    hooks = ["on_train_batch_start", "on_before_backward", "on_after_backward"]
    hooks += ["on_before_optimizer_step", "_decide", "on_train_batch_end"]
    callback = time_hooks(GradStatsCallback(**options), hooks, clock)
    return fit(Module(build(device), clock), [callback], device, steps, **(settings or {}))


def recipe(build, device, steps, settings=None):
    class Recipe(Module):
        def on_before_optimizer_step(self, optimizer):
            self.clock.wrap(lambda: self.log_dict(grad_norm(self, 2)))()

    return fit(Recipe(build(device), Clock()), [], device, steps, **(settings or {}))


def in_fastai(build, device, steps):
    from fastai.data.core import DataLoaders
    from fastai.learner import Learner
    from fastai.optimizer import OptimWrapper

    from grad_plugins.fastai import GradStatsCallback

    (model, loss_fn), clock = build(device), Clock()
    holder = torch.nn.ModuleList([model])

    def forward(_):
        clock.total *= learn.iter > WARM_UP
        return loss_fn()

    holder.forward = forward
    hooks = ["before_backward", "after_backward", "before_step", "_commit", "after_batch"]
    callback = time_hooks(GradStatsCallback(), hooks, clock)
    time_hooks(callback._watcher, ["begin_batch"], clock)
    loaders = DataLoaders([BATCH] * (WARM_UP + steps), [], device=None)
    learn = Learner(loaders, holder, loss_func=lambda loss, _: loss, cbs=callback)
    learn.opt = OptimWrapper(opt=optimizer_for(model))
    learn.fit(1)
    return clock.total / steps


def in_loop(build, device, steps):
    """observe() and the Metric, each straight after its own backward pass, and the bare step."""
    model, loss_fn = build(device)
    optimizer = optimizer_for(model)
    stats, metric = GradStats(model, optimizer), GradStatsMetric().to(device)
    totals, bare = [], Clock()
    for call in (stats.observe, lambda _: metric.update(model)):
        clock = Clock()
        for step in range(WARM_UP + steps):
            clock.total *= step > WARM_UP
            bare.total *= step > WARM_UP
            loss = bare.wrap(loss_fn)()
            bare.wrap(loss.backward)()
            clock.wrap(call)(loss)
            bare.wrap(optimizer.step)()
            bare.wrap(optimizer.zero_grad)()
        totals.append(clock.total / steps)
    return *totals, bare.total / steps


def compare(name, build, device, steps, brief):
    with contextlib.redirect_stdout(io.StringIO()):
        ours = in_lightning(build, device, steps)
        peer = attempt(partial(recipe, build, device, 10 if brief else min(steps, 50)))
        fastai = in_fastai(build, device, steps) if find_spec("fastai") and not brief else "-"
        *plain, step = in_loop(build, device, 5 if brief else steps)
    ratio = peer / ours if isinstance(peer, float) else "-"
    row(name, step, ours, f"{ours / step:.1%}", peer, ratio, fastai, *("--" if brief else plain))


def attempt(run):
    try:
        return run()
    except (NotImplementedError, RuntimeError):  # grad_norm cannot read a sparse gradient
        return "fails"


if __name__ == "__main__":
    cases = MODELS | UNTUNED
    if torch.cuda.is_available():  # the CPU's batch leaves a GPU idle
        cases["GPT-2, 8 x 1024"] = partial(MODELS["GPT-2"], shape=(8, 1024))
    options = arguments(__doc__, cases, brief="Lightning only, with short runs of its peers")
    header(
        *("Model", "Bare step (ms)", "Lightning (ms)", "Share of step", "Recipe (ms)"),
        *("Recipe / Lightning", "fastai (ms)", "Loop (ms)", "Metric (ms)"),
    )
    for case in options.cases:
        compare(case, cases[case], options.device, options.steps, options.brief)
