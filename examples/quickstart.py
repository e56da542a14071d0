"""Watch a healthy model in Lightning and in fastai, then diagnose a broken one."""

import logging
import warnings
from pathlib import Path

import torch
from digits import Classifier, loader, trainer
from fastai.data.core import DataLoaders
from fastai.learner import Learner
from torch import nn

import grad_plugins.fastai
import grad_plugins.lightning
from grad_plugins import GradientWarning, summary, write_report


class Net(nn.Module):
    def __init__(self, quantize=False):
        super().__init__()
        self.quantize = quantize
        self.encoder = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 32), nn.Tanh())
        self.classifier = nn.Linear(32, 10)

    def forward(self, pixels):
        code = self.encoder(pixels)
        if self.quantize:
            code = torch.floor(8 * code) / 8
        return self.classifier(code)


torch.manual_seed(0)
logging.disable(logging.INFO)
warnings.filterwarnings("ignore", module="lightning")
warnings.filterwarnings("ignore", category=GradientWarning)  # the end of each fit prints them too

print("\n== A healthy model in Lightning")
watch = grad_plugins.lightning.GradStatsCallback()
trainer(watch).fit(Classifier(Net()), loader())
print(summary(watch.record))

print("\n== The same in fastai")
loaders = DataLoaders(loader(), loader(rows=slice(1600, None)), device="cpu")
learn = Learner(loaders, Net(), nn.CrossEntropyLoss(), cbs=grad_plugins.fastai.GradStatsCallback())
with learn.no_bar():
    learn.fit(2, 3e-3)
print(learn.grad_stats.record.tree())

print("\n== A broken model")
watch = grad_plugins.lightning.GradStatsCallback()
trainer(watch).fit(Classifier(Net(quantize=True)), loader())
Path("runs").mkdir(exist_ok=True)
print(f"\nThe full report is in {write_report(watch.record, 'runs/report.html')}")
