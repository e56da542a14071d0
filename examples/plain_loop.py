"""A hand-written loop in float16, with a GradScaler and clipping."""

import torch
import torch.nn.functional as F
from digits import loader
from torch import nn

from grad_plugins import GradStats, summary

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
scaler = torch.amp.GradScaler(device, init_scale=2.0**22)

stats = GradStats(model, optimizer)
for x, y in loader():
    with torch.autocast(device, torch.float16):
        loss = F.cross_entropy(model(x.to(device)), y.to(device))
    scaler.scale(loss).backward()
    verdict = stats.observe(loss, scaler=scaler)
    scaler.unscale_(optimizer)
    if not verdict.skip:
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    if verdict.stop:
        break
stats.finish()
print(summary(stats.record))
