"""fastai Learners for the model and data of ``runs``."""

import torch
import torch.nn.functional as F
from fastai.callback.core import Callback
from fastai.callback.fp16 import MixedPrecision
from fastai.data.core import DataLoaders, TfmdDL
from fastai.learner import Learner
from runs import Net, frozen

from grad_plugins.fastai import GradStatsCallback


class Samples(list):
    def new_empty(self):
        return Samples()


def learner(data, net=None, cbs=(), options=None, watched=True, **settings):
    def samples(batches):
        pairs = [pair for x, y in batches for pair in zip(x, y, strict=True)]
        return TfmdDL(Samples(pairs), bs=len(data[0][0]), num_workers=0)

    cbs = [GradStatsCallback(**options or {})] * watched + list(cbs)
    loaders = DataLoaders(samples(data), samples(data[:1]), device=settings.pop("device", "cpu"))
    return Learner(loaders, net or Net(), F.cross_entropy, cbs=cbs, **{"lr": 0.01} | settings)


class CpuMixedPrecision(MixedPrecision):
    """The stock scaler turns itself off without CUDA."""

    def before_fit(self):
        super().before_fit()
        self.learn.scaler = torch.amp.GradScaler("cpu", init_scale=self.kwargs["init_scale"])


class Before(Callback):
    """Keeps the weights, buffers and optimizer state from before one batch."""

    run_valid = False

    def __init__(self, index):
        self.index = index

    def now(self):
        return [frozen(self.model), frozen(self.opt)[0]["state"]]

    def before_batch(self):
        if self.iter == self.index and self.epoch == 0:
            self.then = self.now()
