"""The benchmarks' models. ``MODELS[name](device)`` gives a model and a closure for its loss."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn


def classifier(model, shape, device, dtype=torch.float32):
    model.to(device, dtype)
    x = torch.randn(shape, device=device, dtype=dtype)
    y = torch.randint(10, shape[:1], device=device)
    return model, lambda: F.cross_entropy(model(x), y)


def mlp(device="cpu"):
    layers = [part for _ in range(5) for part in (nn.Linear(64, 64), nn.GELU())]
    return classifier(nn.Sequential(*layers, nn.Linear(64, 64)), (32, 64), device)


def vision(name, device="cpu", shape=(8, 3, 64, 64), dtype=torch.float32):
    import torchvision

    return classifier(torchvision.models.get_model(name), shape, device, dtype)


def gpt2(device="cpu", shape=(2, 64), dtype=torch.float32, **config):
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(bos_token_id=0, eos_token_id=0, **config)).to(device, dtype)
    tokens = torch.randint(model.config.vocab_size, shape, device=device)
    return model, lambda: model(tokens, labels=tokens, use_cache=False).loss


MODELS = {
    "MLP": mlp,
    "Deep narrow": partial(gpt2, shape=(4, 16), n_layer=24, n_embd=64, n_head=4, vocab_size=512),
    "DenseNet-121": partial(vision, "densenet121"),
    "ResNet-50": partial(vision, "resnet50"),
    "GPT-2": gpt2,
}


def channels_last(device="cpu"):
    model, loss_fn = vision("resnet50", device)
    return model.to(memory_format=torch.channels_last), loss_fn


def sparse_embedding(device="cpu"):
    model = nn.Sequential(nn.EmbeddingBag(2_000_000, 64, sparse=True), nn.Linear(64, 10)).to(device)
    y = torch.randint(10, (256,), device=device)
    return model, lambda: F.cross_entropy(model(torch.randint(2_000_000, (256, 16)).to(device)), y)


class LowRank(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.weight.shape[0], 8, bias=False)
        self.up = nn.Linear(8, base.weight.shape[1], bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def lora(device="cpu"):
    model, loss_fn = gpt2(device, shape=(1, 32))
    for block in model.requires_grad_(False).transformer.h:
        block.attn.c_attn = LowRank(block.attn.c_attn).to(device)
    return model, loss_fn


def tiny_parameters(device="cpu", count=5000):
    model = nn.ModuleList(nn.Linear(4, 4) for _ in range(count // 2)).to(device)
    x = torch.randn(8, 4, device=device)
    return model, lambda: torch.stack([layer(x) for layer in model]).square().mean(1).sum()


UNTUNED = {
    "Deep narrow, bfloat16": partial(MODELS["Deep narrow"], dtype=torch.bfloat16),
    "ResNet-50, channels_last": channels_last,
    "Sparse embedding, 128 M": sparse_embedding,
    "LoRA on GPT-2": lora,
    "5,000 tiny parameters": tiny_parameters,
}
