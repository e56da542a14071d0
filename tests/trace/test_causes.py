"""Each fault is planted among decoys; the line to blame ends in a ``# <-`` comment."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from grad_plugins import explain

BODY = ("body.weight", "body.bias")


class Net(nn.Module):
    """``middle`` sits between ``body`` and ``head``; ``side`` reaches the loss without it."""

    def __init__(self, middle):
        super().__init__()
        self.body = nn.Linear(6, 20)
        self.side = nn.Linear(6, 20)
        self.head = nn.Linear(20, 3)
        self.middle = middle
        self.log = []

    def forward(self, x):
        h = self.body(x)
        self.log += [h.detach().mean().item(), h.argmax(1).tolist(), h.floor().log().sum().item()]
        h = h + (h.round() - h).detach() / 100
        out = self.head(self.middle(h) + self.side(x))
        with torch.no_grad():
            self.log.append((out.softmax(1).argmax(1) == 0).float().mean())
        return out


def run(middle, loss=F.cross_entropy):
    torch.manual_seed(0)
    model = Net(middle)
    x, y = torch.randn(16, 6), torch.randint(3, (16,))
    return explain(model, lambda: loss(model(x), y))


def check(findings, kind, op, parameters=BODY):
    (finding,) = findings
    assert (finding.kind, finding.cause.op, finding.step) == (kind, op, 0)
    assert set(finding.parameters) == set(parameters)
    assert finding.cause.filename == __file__
    assert finding.cause.source.endswith("# <-")
    assert finding.cause.reason
    return finding


def under_no_grad(h):
    with torch.no_grad():  # <-
        h = h * 2
        return F.gelu(h)


@torch.no_grad()  # <-
def decorated(h):
    return h * 2


def under_inference_mode(h):
    with torch.inference_mode():
        h = h * 2  # <-
    return h.clone()


def through_numpy(h):
    array = h.numpy(force=True)  # <-
    array = np.tanh(array)
    return torch.from_numpy(array)


def through_item(h):
    total = 0.0
    for row in h:
        total += row.sum().item()  # <-
    mean = total / len(h)
    return torch.ones(20) * mean


def new_parameter(h):
    h = h * 2
    wrapped = nn.Parameter(h)  # <-
    return wrapped + 1


def through_data_setter(h):
    holder = torch.zeros(16, 20)
    holder.data = h  # <-
    return holder


def written_into_a_view(h):
    out = torch.zeros(16, 20)
    out[:, :10].copy_(h[:, :10])
    return out.detach()  # <-


def scaled_then_cut(h):
    h = h / h.detach().abs().max()
    mask = h > 0
    kept = h.detach()  # <-
    return kept * mask


class Forgetful(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return None


class Zeroing(Forgetful):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * 0


class Dividing(Forgetful):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return grad / 0


class RoundThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return torch.from_numpy(x.detach().numpy().round())

    @staticmethod
    def backward(ctx, grad):
        return grad


CUTS = [
    ("detach", lambda h: h.detach()),  # <-
    ("detach_", lambda h: h.clone().detach_()),  # <-
    ("detach", lambda h: RoundThrough.apply(h).detach()),  # <-
    ("detach", lambda h: torch.from_numpy(np.sin(h.detach().numpy()))),  # <-
    ("data", lambda h: h.data * 2),  # <-
    ("argmax", lambda h: F.one_hot(h.argmax(1), 20).float()),  # <-
    ("max", lambda h: h.max(1, keepdim=True)[1].float()),  # <-
    ("long", lambda h: h.long().float()),  # <-
    ("to", lambda h: h.to(torch.int32)),  # <-
    ("gt", lambda h: (h > 0).float()),  # <-
    ("tolist", lambda h: torch.tensor(h.tolist())),  # <-
    ("tensor", lambda h: torch.tensor(h, requires_grad=True)),  # <-
    ("tensor", lambda h: torch.tensor([h[0, 0], h[1, 1]]).sum()),  # <-
    ("Variable", lambda h: torch.autograd.Variable(h * 2) + 1),  # <-
    ("Forgetful", lambda h: Forgetful.apply(h)),  # <-
    ("sample", lambda h: torch.distributions.Normal(h, 1).sample()),  # <-
    ("no_grad", under_no_grad),
    ("no_grad", decorated),
    ("inference_mode", under_inference_mode),
    ("numpy", through_numpy),
    ("item", through_item),
    ("Parameter", new_parameter),
    ("data", through_data_setter),
    ("detach", written_into_a_view),
    ("detach", scaled_then_cut),
]


@pytest.mark.filterwarnings("ignore:To copy construct", "ignore:Converting a tensor")
@pytest.mark.parametrize(("op", "middle"), CUTS)
def test_cut(op, middle):
    check(run(middle), "missing", op)


def floor_in_checkpoint(h):
    return h.floor()  # <-


ZEROS = [
    ("floor", lambda h: torch.floor(h).tanh()),  # <-
    ("round", lambda h: (h * 4).round() / 4),  # <-
    ("ceil_", lambda h: h.clone().ceil_()),  # <-
    ("sign", lambda h: h.sign()),  # <-
    ("clamp", lambda h: h.clamp(50, 60) / 50),  # <-
    ("relu", lambda h: F.relu(h - 100)),  # <-
    ("relu", lambda h: nn.ReLU(inplace=True)(h - 100)),  # <-
    ("tanh", lambda h: (h + 100).tanh()),  # <-
    ("sigmoid", lambda h: torch.sigmoid(h + 100)),  # <-
    ("softmax", lambda h: h[..., None].softmax(-1)[..., 0]),  # <-
    ("log_softmax", lambda h: F.log_softmax(h[:, None], dim=1)[:, 0]),  # <-
    ("mul", lambda h: 0 * h),  # <-
    ("mul", lambda h: h * torch.zeros(20)),  # <-
    ("where", lambda h: torch.where(h > 100, h, 1.0)),  # <-
    ("sub", lambda h: h - h),  # <-
    ("Zeroing", lambda h: Zeroing.apply(h)),  # <-
    ("float", lambda h: h.half().float() * 1e-9),  # <-
    ("floor", lambda h: checkpoint(floor_in_checkpoint, h, use_reentrant=True)),
    ("floor", lambda h: checkpoint(floor_in_checkpoint, h, use_reentrant=False)),
]


@pytest.mark.parametrize(("op", "middle"), ZEROS)
def test_zero(op, middle):
    check(run(middle), "zero", op)


def divided_by_its_norm(h):
    size = h[..., None].norm(dim=2)  # <-
    return h / size


@pytest.mark.parametrize(
    ("op", "middle"),
    [
        ("normalize", lambda h: F.normalize(h[..., None], dim=2)[..., 0]),  # <-
        ("layer_norm", lambda h: F.layer_norm(h[..., None], (1,))[..., 0]),  # <-
        ("norm", divided_by_its_norm),
    ],
)
def test_norm_over_one_element(op, middle):
    """Rounding decides whether the gradient is exactly zero or only noise."""
    findings = run(middle)
    assert findings[0].kind in ("zero", "vanishing")
    assert "length one" in check(findings, findings[0].kind, op).cause.reason


def masked_attention(h, diagonal=1):
    mask = torch.ones(16, 16, dtype=torch.bool).triu(diagonal)
    scores = (h @ h.T / 20).masked_fill(mask, -math.inf)
    return scores.softmax(1) @ h  # <-


def sqrt_after_attention(h):
    h = masked_attention(h)
    return (h * 0).sqrt()  # <-


def hidden_by_where(h):
    root = h.sqrt()  # <-
    return torch.where(h > 0, root, 0.0)


def entropy_of_one_hot(h):
    p = (h * 1000).softmax(1)
    logs = p.log()  # <-
    return p * logs


def overflowing_sigmoid(h):
    big = (h * 1000).exp()  # <-
    return 1 / (1 + big)


def mask_times_zero(h):
    mask = torch.full((20,), -math.inf)
    return h * (mask * 0)  # <-


EVERYTHING = (*BODY, "side.weight", "side.bias", "head.weight", "head.bias")
NONFINITE = [
    ("sqrt", sqrt_after_attention, BODY),
    ("sqrt", hidden_by_where, BODY),
    ("exp", overflowing_sigmoid, BODY),
    ("acos", lambda h: (h / h.detach()).acos(), BODY),  # <-
    ("pow", lambda h: h.relu().add(h * 0) ** 0.5, BODY),  # <-
    ("Dividing", lambda h: Dividing.apply(h), BODY),  # <-
    ("log", entropy_of_one_hot, EVERYTHING),
    ("log", lambda h: h.relu().log(), EVERYTHING),  # <-
    ("div", lambda h: h / (h * 0).norm(), EVERYTHING),  # <-
    ("std", lambda h: h * h[:1].std(0), EVERYTHING),  # <-
    ("softmax", lambda h: masked_attention(h, diagonal=0), EVERYTHING),
    ("mul", mask_times_zero, EVERYTHING),
    ("half", lambda h: (h * 1e6).half().float(), EVERYTHING),  # <-
]


@pytest.mark.filterwarnings("ignore:std")
@pytest.mark.parametrize(("op", "middle", "parameters"), NONFINITE)
def test_nonfinite(op, middle, parameters):
    check(run(middle), "nonfinite", op, parameters)


@pytest.mark.parametrize(
    "middle",
    [
        lambda h: h,
        masked_attention,
        RoundThrough.apply,
        lambda h: F.gumbel_softmax(h, hard=True),
        lambda h: checkpoint(F.gelu, h, use_reentrant=True),
        lambda h: torch.vmap(torch.sin)(h),
        lambda h: torch.fft.fft(h).abs(),
        lambda h: h * torch.empty(16, 1).bernoulli_(0.0),
        lambda h: h.relu_(),
    ],
)
def test_harmless(middle):
    assert run(middle) == []


def test_argmax_in_the_loss():
    def loss(out, y):
        guess = out.argmax(1).float()  # <-
        return F.mse_loss(guess, y.float()).requires_grad_()

    check(run(lambda h: h, loss), "missing", "argmax", EVERYTHING)


def test_most_units_dead():
    shift = torch.tensor([-100.0] * 18 + [0.0] * 2)
    findings = run(lambda h: F.relu(h + shift))  # <-
    assert "18 of its 20 units" in check(findings, "dead_units", "relu").what


def test_nearly_saturated():
    check(run(lambda h: torch.sigmoid(h - 20)), "vanishing", "sigmoid")  # <-


def test_huge_gain():
    check(run(lambda h: (h - h.detach()) / 1e-9), "exploding", "div")  # <-


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.left = nn.Linear(4, 4)
        self.right = nn.Linear(4, 4)
        self.idle = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))  # idle
        self.logged = nn.Linear(4, 4)
        self.wrapped = nn.Linear(4, 4)
        self.spare = nn.Parameter(torch.ones(4))  # spare
        self.gain = nn.Parameter(torch.ones(4))
        self.doubled = 2 * self.gain.detach()  # gain
        self.coefficient = 0.5

    def forward(self, x):
        left = self.left(x).detach()  # left
        right = self.right(x).data  # right
        extra = self.logged(x)  # logged
        self.last = extra.detach().sum().item()
        wrapped = checkpoint(self.wrapped, x, use_reentrant=True)  # wrapped
        return {"out": (left + right + wrapped, self.coefficient * self.doubled)}


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_each_cause_has_its_own_finding():
    model = nn.Sequential(Branches())
    findings = explain(model, lambda: torch.mul(*model(torch.ones(2, 4))["out"]).sum())
    found = {f.cause.source.rpartition("# ")[2]: (f.cause.op, f.cause.module) for f in findings}
    assert found == {
        "left": ("detach", "0"),
        "right": ("data", "0"),
        "idle": ("never called", "0.idle"),
        "logged": ("unused result", "0.logged"),
        "wrapped": ("checkpoint", "0"),
        "spare": ("never used", "0"),
        "gain": ("detach", "0"),
    }
    for finding in findings:
        name = finding.cause.source.rpartition("# ")[2]
        assert {parameter.split(".")[1] for parameter in finding.parameters} == {name}


@pytest.mark.parametrize("where", ["input", "target", "weight"])
def test_nan_from_before_the_step(where):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
    x, y = torch.ones(3, 4), torch.ones(3, 1)
    {"input": x, "target": y, "weight": model[2].weight.data}[where][0, 0] = math.nan
    (finding,) = explain(model, lambda: F.mse_loss(model(x), y))
    cause = finding.cause
    expected = {"input": ("input", "0"), "target": ("input", ""), "weight": ("parameter", "2")}
    assert (cause.op, cause.module) == expected[where]
    assert ("2.weight" if where == "weight" else "batch") in cause.reason


def test_dead_layer_is_blamed_for_the_next_layers_weight_too():
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Dropout(), nn.Linear(8, 2))
    nn.init.constant_(model[0].bias, -100)
    findings = explain(model, lambda: model(torch.randn(5, 4)).square().sum())  # <-
    finding = check(findings, "zero", "relu", ("0.weight", "0.bias", "3.weight"))
    assert finding.cause.module == "1"


def test_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        check(run(lambda h: h.floor()), "zero", "floor")  # <-
        assert run(F.gelu) == []


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(4, 3)
        self.other = nn.Linear(4, 5)

    def forward(self, x):
        return torch.cat([self.other(x), self.body(x)], 1)  # <-


@pytest.mark.parametrize(
    ("kind", "op", "spoil"),
    [
        ("zero", "round", lambda part: part.round()),  # <-
        ("zero", "argmax", lambda part: part.argmax(1).float()),  # <-
        ("zero", "detach", lambda part: (part * 2).detach()),  # <-
        ("vanishing", "sigmoid", lambda part: (part - 20).sigmoid()),  # <-
        ("zero", "cat", lambda part: torch.tensor(1.0)),
    ],
)
@pytest.mark.parametrize("split", [lambda t: (t[:, :5], t[:, 5:]), lambda t: t.split(5, 1)])
def test_fault_in_one_slice_of_a_joined_output(kind, op, spoil, split):
    model = TwoHeads()

    def loss():
        other, part = split(model(torch.ones(2, 4)))
        other = other + (other.floor() - other).detach()
        return other.sum() + spoil(part).sum()

    check(explain(model, loss), kind, op)


def test_deep_sigmoid_stack():
    torch.manual_seed(0)
    model = nn.Sequential(*(m for _ in range(10) for m in (nn.Linear(16, 16), nn.Sigmoid())))
    (finding,) = explain(model, lambda: model(torch.randn(8, 16)).square().mean())
    assert (finding.kind, finding.cause.op) == ("vanishing", "sigmoid")
    assert isinstance(model.get_submodule(finding.cause.module), nn.Sigmoid)
    assert "0.weight" in finding.parameters
    assert "18.weight" not in finding.parameters


def test_side_branch_of_a_healthy_trunk():
    torch.manual_seed(0)
    model = nn.ModuleDict({"trunk": nn.Linear(4, 8), "body": nn.Linear(8, 1)})

    def loss():
        h = model["trunk"](torch.randn(16, 4))
        weights = F.normalize(model["body"](h))  # <-
        return (h * weights).exp().sum()

    check(explain(model, loss), "vanishing", "normalize")
