"""DDP on two CPU processes. The record comes back to the process that called fit."""

import atexit
import time

from digits import Classifier, loader, trainer
from torch import nn

from grad_plugins import summary
from grad_plugins.lightning import GradStatsCallback

# On a busy CPU, torch can abort a worker that exits before gloo's threads have finished.
atexit.register(time.sleep, 1)

if __name__ == "__main__":
    watch = GradStatsCallback()
    module = Classifier(nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 10)))
    trainer(watch, strategy="ddp_spawn", devices=2).fit(module, loader())
    print(summary(watch.record))
