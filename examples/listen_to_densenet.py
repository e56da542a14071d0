"""Listen to four layers of a DenseNet for 200 steps in fastai, then stop."""

import torch
from digits import loader
from fastai.data.core import DataLoaders
from fastai.learner import Learner
from torch import nn
from torchvision.models import DenseNet

from grad_plugins import sonify
from grad_plugins.fastai import GradStatsCallback

LAYERS = [
    "features.conv0.weight",
    "features.denseblock1.denselayer1.conv2.weight",
    "features.denseblock2.denselayer2.conv2.weight",
    "classifier.weight",
]

torch.manual_seed(0)
model = DenseNet(growth_rate=8, block_config=(2, 2), num_init_features=16, num_classes=10)
model.features.conv0 = nn.Conv2d(1, 16, 3, padding=1, bias=False)
loaders = DataLoaders(loader((1, 8, 8)), loader((1, 8, 8), rows=slice(1600, None)), device="cpu")
watch = GradStatsCallback(include=LAYERS, stop_after_steps=200)
learn = Learner(loaders, model, nn.CrossEntropyLoss(), cbs=watch)
with learn.no_bar():
    learn.fit(100, 3e-3)

sound = sonify(watch.record, "densenet.wav")
print(f"densenet.wav: {sound.seconds:.0f} s, {len(sound.layers)} layers")
