"""Find where and when a run exploded, from its history and its gradient tree."""

import numpy as np
import torch
from digits import Classifier, loader, trainer
from torch import nn

from grad_plugins import plot_history
from grad_plugins.lightning import GradStatsCallback

torch.manual_seed(0)
blocks = [nn.Sequential(nn.Linear(64, 64), nn.LeakyReLU(0.5)) for _ in range(3)]
module = Classifier(nn.Sequential(*blocks, nn.Linear(64, 10)), torch.optim.SGD, lr=3.0)
watch = GradStatsCallback()
trainer(watch).fit(module, loader())

record = watch.record
step = record.steps[np.argmax(record.total_norm > 100 * record.total_norm[0])]
print(f"\nThe norm first passed 100 times its starting value at step {step}:")
node = record.tree(step).weights
while len(node):
    node = max(node.values(), key=lambda child: child.norm)
    print(f"  {node.path:20} norm {node.norm:.3g}")
print("Its history:", record["norm"][: step + 1, record.names.index(node.path)].round(2))
plot_history(record).savefig("explosion.png")
