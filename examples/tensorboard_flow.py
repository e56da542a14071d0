"""Gradient flow with and without BatchNorm. Afterwards: tensorboard --logdir runs"""

import torch
from digits import Classifier, loader, trainer
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn

from grad_plugins.lightning import GradStatsCallback


def deep_net(normalize):
    layers = []
    for _ in range(10):
        middle = nn.BatchNorm1d(64) if normalize else nn.Identity()
        layers += [nn.Linear(64, 64, bias=not normalize), middle, nn.Sigmoid()]
    return nn.Sequential(*layers, nn.Linear(64, 10))


torch.manual_seed(0)
for name, normalize in (("plain", False), ("batchnorm", True)):
    print(f"\n== {name}")
    watch, logger = GradStatsCallback(log_detail="layers"), TensorBoardLogger("runs", name)
    module = Classifier(deep_net(normalize), torch.optim.SGD, lr=0.1)
    trainer(watch, logger=logger, log_every_n_steps=10).fit(module, loader())
