"""A filter bank whose centre frequencies never move, because they are stored in hertz."""

import math

import torch
import torch.nn.functional as F
from digits import Classifier, trainer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from grad_plugins.lightning import GradStatsCallback

RATE = 16_000


class FilterBank(nn.Module):
    def __init__(self, unit):
        super().__init__()
        self.unit = unit
        self.centres = nn.Parameter(torch.linspace(500, 1500, 8)[:, None] / unit)
        self.head = nn.Linear(8, 4)

    def forward(self, wave):
        time = torch.arange(-7, 8) / RATE
        window = torch.exp(-((time / 3e-4) ** 2)) / 2
        filters = window * torch.cos(2 * math.pi * self.unit * self.centres * time)
        return self.head(F.conv1d(wave, filters[:, None]).abs().mean(-1))


torch.manual_seed(0)
labels = torch.randint(4, (3200,))
pitch = torch.tensor([900.0, 2200.0, 3600.0, 5000.0])[labels, None, None]
waves = torch.sin(2 * math.pi * (pitch * torch.arange(64) / RATE + torch.rand(3200, 1, 1)))
tones = DataLoader(TensorDataset(waves, labels), batch_size=32)

for name, unit in (("hertz", 1), ("kilohertz", 1000)):
    print(f"\n== Centres in {name}")
    module = Classifier(FilterBank(unit), torch.optim.SGD, lr=0.2)
    trainer(GradStatsCallback(), max_epochs=1).fit(module, tones)
