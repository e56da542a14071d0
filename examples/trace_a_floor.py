"""Trace all-zero gradients to a floor, in one pass and without training."""

import torch
import torch.nn.functional as F
from digits import loader
from torch import nn

from grad_plugins import explain


class Quantized(nn.Module):
    def __init__(self, straight_through):
        super().__init__()
        self.straight_through = straight_through
        self.encoder, self.head = nn.Linear(64, 32), nn.Linear(32, 10)

    def forward(self, pixels):
        code = 4 * self.encoder(pixels)
        levels = torch.floor(code)
        return self.head(code + (levels - code).detach() if self.straight_through else levels)


torch.manual_seed(0)
x, y = next(iter(loader()))
broken, repaired = Quantized(straight_through=False), Quantized(straight_through=True)
print(*explain(broken, lambda: F.cross_entropy(broken(x), y)), sep="\n")
assert not explain(repaired, lambda: F.cross_entropy(repaired(x), y))
print("With a straight-through estimator there is nothing to report.")
