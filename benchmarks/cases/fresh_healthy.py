"""Model-labelled healthy runs: each looks alarming in some way, and learns."""

import copy
import math
from collections.abc import Callable

import tasks
import torch
import torch.nn.functional as F
from case import Case, Run
from fresh_faulty import mlp, noisy_regression
from open_cases import stack
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm, weight_norm
from torch.optim import SGD, Adadelta, Adafactor, Adagrad, Adam, Adamax, AdamW, RMSprop
from torch.optim.lr_scheduler import (
    CosineAnnealingWarmRestarts,
    LambdaLR,
    MultiStepLR,
    OneCycleLR,
)

HEALTHY: list[Case] = []


def healthy(build: Callable[[], Run]) -> Callable[[], Run]:
    """Register a builder; its docstring is the note."""
    HEALTHY.append(Case(build.__name__, build, (), (), None, build.__doc__ or "", None))
    return build


def own_loss(per_example: Tensor, _: Tensor) -> Tensor:
    """For models that compute their loss themselves."""
    return per_example.mean()


def zeroed(layer: nn.Module) -> nn.Module:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


# Gradients that the architecture cancels


@healthy
def pairwise_reward_model() -> Run:
    """Only score differences enter the loss, so the output bias has no gradient to speak of."""
    tasks.seed()
    taste = torch.randn(16)
    pairs = torch.randn(150, 32, 2, 16)
    batches = [(x, ((x[:, 0] - x[:, 1]) @ taste).sign()) for x in pairs]
    model = stack(trunk=mlp(16, 32, 16), act=nn.GELU(), reward=nn.Linear(16, 1))

    def loss(scores: Tensor, sign: Tensor) -> Tensor:
        return -F.logsigmoid(sign * (scores[:, 0, 0] - scores[:, 1, 0])).mean()

    return Run(model, AdamW(model.parameters(), lr=3e-3), batches, loss)


class RowAttention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Conv1d(8, 24, 3, padding=1)
        self.norm = nn.InstanceNorm1d(24, affine=True)
        self.query, self.key, self.value = (nn.Linear(24, 24) for _ in range(3))
        self.head = nn.Linear(192, 10)

    def forward(self, x: Tensor) -> Tensor:
        h = F.gelu(self.norm(self.embed(x))).mT
        mixed = F.scaled_dot_product_attention(self.query(h), self.key(h), self.value(h))
        return self.head((h + mixed).flatten(1))


@healthy
def key_bias_and_instance_norm() -> Run:
    """Softmax cancels the key bias, and InstanceNorm the convolution's."""
    tasks.seed()
    model = RowAttention()
    optimizer = SGD(model.parameters(), lr=0.05, momentum=0.9)
    return Run(model, optimizer, tasks.digits(120, (8, 8)), F.cross_entropy)


# Branches that start shut


class ReZero(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.branch = mlp(32, 32, 32)
        self.alpha = nn.Parameter(torch.zeros(()))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.alpha * self.branch(x)


@healthy
def rezero_under_sgd() -> Run:
    """Six residual branches wait behind scalars that start at zero."""
    tasks.seed()
    blocks = nn.Sequential(*(ReZero() for _ in range(6)))
    model = stack(stem=nn.Linear(64, 32), blocks=blocks, head=nn.Linear(32, 10))
    optimizer = SGD(model.parameters(), lr=0.03, momentum=0.9)
    return Run(model, optimizer, tasks.digits(200), F.cross_entropy)


class Denoiser(nn.Module):
    """Adaptive LayerNorm blocks with zero gates and a zero output layer, as in DiT."""

    def __init__(self) -> None:
        super().__init__()
        self.stem, self.time = nn.Linear(64, 96), mlp(1, 16, 16, act=nn.SiLU)
        self.blocks = nn.ModuleList(mlp(96, 64, 96) for _ in range(2))
        self.modulate = nn.ModuleList(zeroed(nn.Linear(16, 288)) for _ in range(2))
        self.out = zeroed(nn.Linear(96, 64))

    def forward(self, x: Tensor) -> Tensor:
        h, time = self.stem(x[:, :-1]), F.silu(self.time(x[:, -1:]))
        for block, modulate in zip(self.blocks, self.modulate, strict=True):
            shift, scale, gate = modulate(time).chunk(3, 1)
            h = h + gate * block(F.layer_norm(h, (96,)) * (1 + scale) + shift)
        return self.out(h)


@healthy
def diffusion_with_zero_gates() -> Run:
    """Zero layers in series wake one after another, under a warm-up that starts at zero."""
    tasks.seed()
    batches = []
    for x, _ in tasks.digits(180):
        noise, time = torch.randn_like(x), torch.rand(32, 1)
        batches.append((torch.cat([(1 - time).sqrt() * x + time.sqrt() * noise, time], 1), noise))
    model = Denoiser()
    optimizer = AdamW(model.parameters(), lr=3e-3)
    scheduler = LambdaLR(optimizer, lambda step: min(1.0, step / 30))
    return Run(model, optimizer, batches, F.mse_loss, scheduler)


# Parts used on some steps only


class OptionalCaption(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.image, self.caption = nn.Linear(64, 32), nn.Linear(10, 32)
        self.head = nn.Linear(32, 10)

    def forward(self, x: Tensor) -> Tensor:
        h = self.image(x[:, :64])
        if x[:, 64:].any():
            h = h + self.caption(x[:, 64:])
        return self.head(F.gelu(h))


@healthy
def rare_second_modality() -> Run:
    """One batch in 25 has captions, from step 12 on; between them that encoder has no gradient."""
    tasks.seed()
    batches = [
        (torch.cat([x, F.one_hot(y, 10) * (step % 25 == 12)], 1), y)
        for step, (x, y) in enumerate(tasks.digits(200))
    ]
    model = OptionalCaption()
    return Run(model, Adamax(model.parameters(), lr=1e-2), batches, F.cross_entropy)


class Switch(nn.Module):
    """Top-1 mixture of experts; the last output column is the load-balancing loss."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Linear(64, 24), nn.LayerNorm(24))
        self.router = nn.Linear(24, 8, bias=False)
        self.experts = nn.ModuleList(mlp(24, 16, 24) for _ in range(8))
        self.head = nn.Linear(24, 10)

    def forward(self, x: Tensor) -> Tensor:
        h = self.stem(x)
        odds = self.router(h).softmax(1)
        choice = odds.argmax(1)
        mixed = torch.zeros_like(h)
        for index in choice.unique().tolist():
            rows = choice == index
            mixed[rows] = odds[rows, index, None] * self.experts[index](h[rows])
        balance = 8 * F.one_hot(choice, 8).float().mean(0) @ odds.mean(0)
        return torch.cat([self.head(h + mixed), balance.expand(len(x), 1)], 1)


@healthy
def switch_routing_small_batches() -> Run:
    """Experts are chosen by argmax, and each often sits a batch out."""

    def loss(out: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(out[:, :10], y) + 0.3 * out[0, 10]

    tasks.seed()
    model = Switch()
    batches = [(2 * x - 0.6, y) for x, y in tasks.digits(160, size=12)]
    return Run(model, AdamW(model.parameters(), lr=3e-3), batches, loss)


class DroppedBlock(nn.Module):
    def __init__(self, drop: float) -> None:
        super().__init__()
        self.drop = drop
        self.branch = nn.Sequential(nn.LayerNorm(32), mlp(32, 32, 32))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.branch(x) * (torch.rand(()) > self.drop) / (1 - self.drop)


@healthy
def stochastic_depth_per_batch() -> Run:
    """A dropped block gets exactly zero gradient, the deepest on six steps in ten."""
    tasks.seed()
    blocks = nn.Sequential(*(DroppedBlock(0.15 * depth) for depth in range(1, 5)))
    model = stack(stem=nn.Linear(64, 32), blocks=blocks, head=nn.Linear(32, 10))
    return Run(model, Adafactor(model.parameters(), lr=0.03), tasks.digits(160), F.cross_entropy)


@healthy
def large_dense_vocabulary() -> Run:
    """Over 99% of the embedding's dense gradient is zero on every step."""
    tasks.seed()
    embed = nn.Embedding(40_000, 8, padding_idx=39_999)
    model = stack(embed=embed, flat=nn.Flatten(), head=mlp(64, 24, 4))
    batches = tasks.topics(150, vocab=39_996)
    return Run(model, Adagrad(model.parameters(), lr=0.1), batches, F.cross_entropy)


# Noisy or sparse gradients


@healthy
def online_batch_of_one() -> Run:
    """Single examples: most are easy and give almost no gradient, a few are not."""
    tasks.seed()
    model = mlp(64, 32, 10, act=nn.ReLU)
    batches = [(2 * x - 0.6, y) for x, y in tasks.digits(4000, size=1)]
    return Run(model, SGD(model.parameters(), lr=0.02), batches, F.cross_entropy)


@healthy
def heavy_tailed_counts() -> Run:
    """Overdispersed counts under a Poisson loss give gradient norms with a long tail."""
    tasks.seed()
    batches = [
        (x[:16], torch.poisson(torch.exp(0.8 * y[:16] + 0.6 * torch.randn(16, 1))))
        for x, y in tasks.regression(200)
    ]
    model = mlp(16, 24, 1, act=nn.Tanh)
    return Run(model, Adam(model.parameters(), lr=5e-3), batches, F.poisson_nll_loss)


class SparseCoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encode, self.decode = nn.Linear(32, 64), nn.Linear(64, 32)
        with torch.no_grad():
            self.encode.weight.copy_(F.normalize(self.encode.weight))
            self.decode.weight.copy_(self.encode.weight.T)

    def forward(self, x: Tensor) -> Tensor:
        code = F.relu(self.encode(x))
        values, index = code.topk(3)
        return self.decode(torch.zeros_like(code).scatter(1, index, values))


@healthy
def top_k_sparse_autoencoder() -> Run:
    """Three of 64 ReLUs fire per example, so most are silent in a batch; all fire over time."""
    tasks.seed()
    atoms = F.normalize(torch.randn(64, 32))
    signals = atoms[torch.randint(64, (200, 12, 2))].sum(2)
    model = SparseCoder()
    return Run(model, Adam(model.parameters(), lr=1e-2), [(x, x) for x in signals], F.mse_loss)


# Plateaus, schedules and convergence


@healthy
def parity_plateau() -> Run:
    """Sparse parity sits at chance for hundreds of steps; the gradient grows as it is solved."""
    tasks.seed()
    bits = 2.0 * torch.randint(2, (2500, 64, 12)) - 1
    batches = [(x, (x[:, :3].prod(1) > 0).long()) for x in bits]
    model = mlp(12, 48, 2, act=nn.ReLU)
    return Run(model, SGD(model.parameters(), lr=0.06), batches, F.cross_entropy)


@healthy
def small_init_leaves_saddle() -> Run:
    """A deep linear map starts near zero; its gradient grows many times over as it escapes."""
    tasks.seed()
    model = nn.Sequential(*(nn.Linear(16, width, bias=False) for width in (16, 16, 4)))
    for layer in model:
        nn.init.normal_(layer.weight, std=0.015)
    batches = [(x, y + 0.1 * torch.randn_like(y)) for x, y in tasks.regression(200, outputs=4)]
    return Run(model, SGD(model.parameters(), lr=0.04, momentum=0.9), batches, F.mse_loss)


@healthy
def one_cycle_separable_convnet() -> Run:
    """The rate climbs 25-fold, then ends 250,000 times below its peak."""
    tasks.seed()
    model = nn.Sequential(
        nn.Conv2d(1, 12, 3, bias=False),
        nn.BatchNorm2d(12),
        nn.ReLU6(),
        nn.Conv2d(12, 12, 3, groups=12, bias=False),
        nn.BatchNorm2d(12),
        nn.ReLU6(),
        nn.Conv2d(12, 12, 1),
        nn.Flatten(),
        nn.Linear(192, 10),
    )
    optimizer = SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=5e-4)
    scheduler = OneCycleLR(optimizer, 0.1, total_steps=161)
    return Run(model, optimizer, tasks.digits(160, (1, 8, 8)), F.cross_entropy, scheduler)


@healthy
def cosine_warm_restarts() -> Run:
    """The rate falls to zero and jumps back four times."""
    tasks.seed()
    model = stack(drop=nn.Dropout(0.1), body=mlp(64, 24, 10))
    optimizer = AdamW(model.parameters(), lr=1e-2)
    scheduler = CosineAnnealingWarmRestarts(optimizer, 500)
    return Run(model, optimizer, tasks.digits(2400), F.cross_entropy, scheduler)


@healthy
def step_decay_three_times() -> Run:
    """After it has learned, the rate is cut tenfold three times."""
    tasks.seed()
    model = mlp(64, 48, 32, 10, act=nn.ELU)
    optimizer = SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=1e-4)
    scheduler = MultiStepLR(optimizer, [100, 140, 170])
    return Run(model, optimizer, tasks.digits(200), F.cross_entropy, scheduler)


@healthy
def decay_to_zero_on_noisy_labels() -> Run:
    """The loss reaches a high noise floor early, and the rate then fades to nothing."""
    tasks.seed()
    model = mlp(16, 16, 1, act=nn.Softsign)
    optimizer = AdamW(model.parameters(), lr=5e-3)
    scheduler = LambdaLR(optimizer, lambda step: (1 - step / 3000) ** 2)
    return Run(model, optimizer, noisy_regression(3000, 2.0), F.mse_loss, scheduler)


@healthy
def full_batch_to_rounding_error() -> Run:
    """An exact fit: loss and gradients fall to rounding error, and the weights stop moving."""
    tasks.seed()
    model = mlp(16, 8, 2, act=nn.Identity)
    batches = tasks.regression(1, outputs=2) * 2500
    return Run(model, SGD(model.parameters(), lr=0.05, momentum=0.8), batches, F.mse_loss)


# Losses that do not simply fall towards zero


@healthy
def gaussian_likelihood_goes_negative() -> Run:
    """The loss crosses zero, and gradients grow as the predicted variance shrinks."""

    def loss(out: Tensor, y: Tensor) -> Tensor:
        return F.gaussian_nll_loss(out[:, :1], y, F.softplus(out[:, 1:]) + 1e-3)

    tasks.seed()
    model = mlp(16, 32, 2, act=nn.SiLU)
    return Run(model, Adam(model.parameters(), lr=4e-3), noisy_regression(200, 0.25), loss)


def follow(leader: nn.Module, follower: nn.Module, rate: float) -> Callable[..., None]:
    """An optimizer hook that keeps ``follower`` a moving average of ``leader``."""

    @torch.no_grad()
    def hook(*_: object) -> None:
        for new, old in zip(leader.parameters(), follower.parameters(), strict=True):
            old.lerp_(new, rate)

    return hook


class RingValues(nn.Module):
    """Q-learning on a ring of eight states whose first half pays; returns each TD loss."""

    def __init__(self) -> None:
        super().__init__()
        self.online = mlp(8, 24, 2, act=nn.LeakyReLU)
        self.target = copy.deepcopy(self.online).requires_grad_(False)

    def forward(self, moves: Tensor) -> Tensor:
        state, action = moves.unbind(1)
        after = (state + 2 * action - 1) % 8
        value = self.online(torch.eye(8)[state]).gather(1, action[:, None])[:, 0]
        reward = (after < 4) * (1 + 0.3 * torch.randn(len(moves)))
        goal = reward + 0.95 * self.target(torch.eye(8)[after]).amax(1)
        return F.smooth_l1_loss(value, goal * (torch.rand(len(moves)) > 0.02), reduction="none")


@healthy
def q_values_climb() -> Run:
    """Bootstrapped targets rise towards the true values, and the loss rises with them."""
    tasks.seed()
    model = RingValues()
    moves = torch.stack([torch.randint(8, (2000, 64)), torch.randint(2, (2000, 64))], 2)
    optimizer = RMSprop(model.online.parameters(), lr=2e-3)
    optimizer.register_step_post_hook(follow(model.online, model.target, 0.03))
    return Run(model, optimizer, [(x, x[:, 0]) for x in moves], own_loss)


class MeanTeacher(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.student = mlp(64, 48, 10)
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)

    def forward(self, x: Tensor) -> Tensor:
        return torch.stack([self.student(F.dropout(x, 0.1)), self.teacher(x).detach()], 1)


@healthy
def mean_teacher() -> Run:
    """Half of the weights change on every step without a gradient or an optimizer."""

    def loss(out: Tensor, y: Tensor) -> Tensor:
        odds = out.softmax(2)
        return F.cross_entropy(out[:16, 0], y[:16]) + 5 * F.mse_loss(odds[:, 0], odds[:, 1])

    tasks.seed()
    model = MeanTeacher()
    optimizer = Adam(model.student.parameters(), lr=5e-3)
    optimizer.register_step_post_hook(follow(model.student, model.teacher, 0.05))
    return Run(model, optimizer, tasks.digits(150), loss)


class VqVae(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder, self.decoder = mlp(64, 48, 16), mlp(16, 48, 64)
        self.codebook = nn.Embedding(32, 2)

    def forward(self, x: Tensor) -> Tensor:
        z = F.normalize(self.encoder(x).view(-1, 2))
        book = F.normalize(self.codebook.weight)
        code = book[(z @ book.T).argmax(1)]
        redrawn = self.decoder((z + (code - z).detach()).view(-1, 16))
        pull = F.mse_loss(code, z.detach()) + 0.25 * F.mse_loss(z, code.detach())
        return (redrawn - x).square().mean(1) + pull


@healthy
def vector_quantized_autoencoder() -> Run:
    """argmax and three detaches sit on the path, and every part still gets its gradient."""
    tasks.seed()
    model = VqVae()
    batches = [(2 * x - 0.6, y) for x, y in tasks.digits(160)]
    return Run(model, Adam(model.parameters(), lr=3e-3), batches, own_loss)


class Gan(nn.Module):
    """Both players in one pass: the generator's gradient is reversed on its way back."""

    def __init__(self) -> None:
        super().__init__()
        self.generator = mlp(4, 24, 2, act=nn.Tanh)
        self.critic = mlp(2, 32, 32, 1, act=lambda: nn.LeakyReLU(0.2))
        for layer in self.critic[::2]:
            spectral_norm(layer)

    def forward(self, real: Tensor) -> Tensor:
        fake = self.generator(torch.randn(len(real), 4))
        scores = self.critic(torch.cat([real, 2 * fake.detach() - fake])).view(2, -1)
        return F.softplus(-scores[0]) + F.softplus(scores[1])


@healthy
def gan_reaches_equilibrium() -> Run:
    """The loss climbs back to 2 ln 2 and stays there once the samples resemble the data."""
    tasks.seed()
    data = torch.tensor([2.0, -1.0]) + 0.5 * torch.randn(600, 64, 2)
    model = Gan()
    optimizer = Adam(model.parameters(), lr=2e-3, betas=(0.5, 0.999))
    return Run(model, optimizer, [(x, x) for x in data], own_loss)


# Precision, parametrizations and optimizers


class Autocast(nn.Module):
    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast("cpu", torch.bfloat16):
            return self.inner(x).float()


@healthy
def bfloat16_autocast() -> Run:
    """Gradients are coarse, and the float32 weights keep every small update."""
    tasks.seed()
    model = Autocast(stack(fc=nn.Linear(64, 64), norm=nn.LayerNorm(64), head=mlp(64, 32, 10)))
    return Run(model, AdamW(model.parameters(), lr=1e-3), tasks.digits(120), F.cross_entropy)


@healthy
def weight_norm_with_adadelta() -> Run:
    """Gated, weight-normalized convolutions at Adadelta's usual rate of 1."""
    tasks.seed()
    model = nn.Sequential(
        weight_norm(nn.Conv1d(8, 32, 3)),
        nn.GLU(1),
        weight_norm(nn.Conv1d(16, 32, 2, dilation=2)),
        nn.GLU(1),
        nn.Flatten(),
        weight_norm(nn.Linear(64, 10)),
    )
    return Run(model, Adadelta(model.parameters()), tasks.digits(160, (8, 8)), F.cross_entropy)


@healthy
def muon_on_matrices() -> Run:
    """Orthogonalized updates keep their size however small the gradient becomes."""
    tasks.seed()
    model = nn.Sequential(
        nn.Linear(64, 32, bias=False),
        nn.RMSNorm(32, elementwise_affine=False),
        nn.SiLU(),
        zeroed(nn.Linear(32, 10, bias=False)),
    )
    optimizer = torch.optim.Muon(model.parameters(), lr=0.03)
    return Run(model, optimizer, tasks.digits(150), F.cross_entropy)


class Spectrum(nn.Module):
    """A peak on a baseline, with parameters whose natural sizes differ by orders of magnitude."""

    def __init__(self) -> None:
        super().__init__()
        self.height = nn.Parameter(torch.tensor(1.0))
        self.centre = nn.Parameter(torch.tensor(656.0))
        self.log_width = nn.Parameter(torch.tensor(0.0))
        self.baseline = nn.Parameter(torch.tensor(0.0))

    def forward(self, wavelength: Tensor) -> Tensor:
        distance = (wavelength - self.centre) / self.log_width.exp()
        return self.baseline + self.height * torch.exp(-distance.square())


@healthy
def physical_fit_with_large_offset() -> Run:
    """The centre is near 656 and needs to move by 0.3, so its relative updates are tiny."""
    tasks.seed()
    wavelengths = 653 + 6 * torch.rand(200, 64)
    peaks = 0.2 + 1.8 * torch.exp(-(((wavelengths - 656.3) / math.exp(-0.3)) ** 2))
    batches = list(zip(wavelengths, peaks + 0.05 * torch.randn_like(peaks), strict=True))
    model = Spectrum()
    return Run(model, Adam(model.parameters(), lr=1e-2), batches, F.mse_loss)


# Pretrained models


@healthy
def pretrained_resnet_fine_tuned() -> Run:
    """ImageNet weights tuned on small images, where many kernel taps see only padding."""
    import timm

    tasks.seed()
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10)
    optimizer = AdamW(model.parameters(), lr=1e-3, fused=True)
    return Run(model, optimizer, tasks.digit_photos(90), F.cross_entropy)


class SentenceClassifier(nn.Module):
    def __init__(self, name: str) -> None:
        from transformers import AutoModel

        super().__init__()
        self.encoder = AutoModel.from_pretrained(name, add_pooling_layer=False).train()
        self.head = nn.Linear(384, 4)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.encoder(tokens).last_hidden_state.mean(1))


@healthy
def pretrained_minilm_at_low_rate() -> Run:
    """A rate of 2e-5 with warm-up and decay barely moves the weights, and the task is learned."""
    tasks.seed()
    model = SentenceClassifier("sentence-transformers/all-MiniLM-L6-v2")
    # Ids from 2,000 up are common words; 101 and 102 open and close a text.
    batches = [
        (F.pad(F.pad(x[:8] + 2000, (1, 0), value=101), (0, 1), value=102), y[:8])
        for x, y in tasks.topics(60, length=6)
    ]
    optimizer = AdamW(model.parameters(), lr=2e-5, fused=True)
    scheduler = LambdaLR(optimizer, lambda step: min(step / 6, (60 - step) / 54))
    return Run(model, optimizer, batches, F.cross_entropy, scheduler)
