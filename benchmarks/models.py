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


def gpt2(device="cpu", shape=(2, 64), **config):
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(bos_token_id=0, eos_token_id=0, **config)).to(device)
    tokens = torch.randint(model.config.vocab_size, shape, device=device)
    return model, lambda: model(tokens, labels=tokens, use_cache=False).loss


MODELS = {
    "MLP": mlp,
    "Deep narrow": partial(gpt2, shape=(4, 16), n_layer=24, n_embd=64, n_head=4, vocab_size=512),
    "DenseNet-121": partial(vision, "densenet121"),
    "ResNet-50": partial(vision, "resnet50"),
    "GPT-2": gpt2,
}
