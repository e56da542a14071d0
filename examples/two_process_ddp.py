"""DDP on two CPU processes. The record comes back to the process that called fit."""

from digits import Classifier, loader, trainer
from torch import nn

from grad_plugins import summary
from grad_plugins.lightning import GradStatsCallback

if __name__ == "__main__":
    watch = GradStatsCallback()
    module = Classifier(nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 10)))
    trainer(watch, strategy="ddp_spawn", devices=2).fit(module, loader())
    print(summary(watch.record))
