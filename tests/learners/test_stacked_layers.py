"""Layers and losses as users write them are stacked, and train as they would alone."""

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch import nn, optim
from torch.nn import functional

from tests.learners.descent import Lambda, assert_trains_as_alone
from torchlt import losses

pytestmark = pytest.mark.filterwarnings("error:.*(one by one|one trial at a time)")


def check(make_body, shape, device, *, trials=3, rows=18, x=None):
    """Eighteen rows put examples last in memory, and five leave them first."""
    x = torch.randn(trials, rows, *shape, dtype=torch.float64) if x is None else x
    width = make_body().double()(x[0].clone())[0].numel()

    def make():
        return nn.Sequential(make_body(), nn.Flatten(), nn.Linear(width, 1))

    assert_trains_as_alone(make, device, stacked=True, x=x, optimizer=optim.SGD, batch_size=None, steps=3)


def after_linear(*layers):
    return nn.Sequential(nn.Linear(4, 6), *layers)


def write_to_a_slice(self, x):
    x = x.clone()
    x[:, :2] *= x[:, 2:4].detach().clone().cos()
    x[:, -1] = 0.5
    x[x > 0.7] = 0.1
    return x


def swap_buffers(self, x):
    if self.training:
        old = self.first.clone()
        self.first.copy_(self.second + x.detach().mean(0))
        self.second.copy_(old)
    return x + self.first - self.second


def clamp_own_weight(self, x):
    if self.training:
        self.gain.data.clamp_(-0.5, 0.5)
    return x * self.gain


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, slope):
        return 3 * ctx.saved_tensors[0] ** 2 * slope


ACTIVATIONS = [nn.ReLU, nn.GELU, nn.SiLU, nn.ELU, nn.SELU, nn.Mish, nn.Softplus, nn.LeakyReLU, nn.PReLU, nn.GLU]
ACTIVATIONS += [nn.Sigmoid, nn.LogSigmoid, nn.Hardswish, nn.ReLU6, nn.Softsign]
FLAT = {kind.__name__: lambda kind=kind: after_linear(kind()) for kind in ACTIVATIONS} | {
    "in place": lambda: nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 6), nn.SiLU(inplace=True)),
    "no bias": lambda: nn.Linear(4, 30, bias=False),
    "bottleneck": lambda: after_linear(nn.Linear(6, 1), nn.Linear(1, 20)),
    "softmax": lambda: after_linear(nn.Softmax(1), nn.Linear(6, 6), nn.LogSoftmax(0)),
    "batch norm": lambda: after_linear(nn.BatchNorm1d(6), nn.BatchNorm1d(6, affine=False, track_running_stats=False)),
    "layer norm": lambda: after_linear(nn.LayerNorm(6), nn.LayerNorm(6, elementwise_affine=False)),
    "group norm": lambda: after_linear(nn.GroupNorm(2, 6)),
    "rms norm": lambda: after_linear(nn.RMSNorm(6)),
    "residual": lambda: after_linear(Lambda(lambda self, x: self.inner(x).add_(x), inner=nn.Linear(6, 6))),
    "concatenation": lambda: after_linear(
        Lambda(lambda self, x: torch.cat([x.sin(), x[:, :2], x.new_ones(len(x), 1)], 1))
    ),
    "chunks": lambda: after_linear(Lambda(lambda self, x: torch.stack(x.chunk(3, -1), 1).amax(1))),
    "constants": lambda: after_linear(Lambda(lambda self, x: x * x.new_tensor([1, 2, 3, 4, 5, 6]) / len(x))),
    "scalar parameter": lambda: after_linear(Lambda(lambda self, x: x * self.t.exp(), t=nn.Parameter(torch.randn(())))),
    "writes to a slice": lambda: after_linear(Lambda(write_to_a_slice)),
    "swapped buffers": lambda: after_linear(
        Lambda(swap_buffers, first=nn.Buffer(torch.rand(6)), second=nn.Buffer(torch.rand(6)))
    ),
    "clamps its weight": lambda: after_linear(Lambda(clamp_own_weight, gain=nn.Parameter(torch.randn(6)))),
    "own autograd function": lambda: after_linear(Lambda(lambda self, x: Cube.apply(x))),
    "einsum": lambda: Lambda(
        lambda self, x: torch.einsum("ni,nj,ijk->nk", x, x, self.w), w=nn.Parameter(torch.rand(4, 4, 2))
    ),
}


@pytest.mark.parametrize("name", FLAT)
@pytest.mark.parametrize("rows", [5, 18])
def test_layers_on_vectors(name, rows, device):
    check(FLAT[name], (4,), device, rows=rows)


def after_convolution(*layers):
    return nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), *layers)


IMAGES = {
    "two layers": lambda: after_convolution(nn.ReLU(inplace=True), nn.Conv2d(4, 4, 3, padding=1)),
    "max pool": lambda: after_convolution(nn.MaxPool2d(3, 2, 1, ceil_mode=True)),
    "average pool": lambda: after_convolution(nn.AvgPool2d(2), nn.AdaptiveAvgPool2d(2)),
    "global pool": lambda: after_convolution(nn.AdaptiveAvgPool2d(1)),
    "batch norm": lambda: after_convolution(nn.BatchNorm2d(4)),
    "instance norm": lambda: after_convolution(nn.InstanceNorm2d(4, affine=True, track_running_stats=True)),
    "group norm": lambda: after_convolution(nn.GroupNorm(2, 4)),
    "layer norm": lambda: after_convolution(nn.LayerNorm([6, 5])),
    "reflected padding": lambda: nn.Conv2d(2, 3, 3, padding=1, padding_mode="reflect"),
    "transposed": lambda: after_convolution(nn.ConvTranspose2d(4, 2, 2, stride=2)),
    "upsampling": lambda: after_convolution(nn.Upsample(scale_factor=2)),
    "linear on rows": lambda: nn.Sequential(nn.Linear(5, 3), nn.ReLU(inplace=True)),
    "channels last": lambda: after_convolution(nn.Conv2d(4, 2, 3)).to(memory_format=torch.channels_last),
    "transformer": lambda: nn.Sequential(
        nn.Flatten(1, 2), nn.Linear(5, 4), nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)
    ),
}


@pytest.mark.parametrize("name", IMAGES)
@pytest.mark.parametrize("trials", [1, 3])
def test_layers_on_images(name, trials, device):
    check(IMAGES[name], (2, 6, 5), device, trials=trials)


@given(st.data())
def test_any_convolution(data):
    axes, groups = data.draw(st.integers(1, 3)), data.draw(st.integers(1, 2))
    kernel, stride, padding, dilation = (
        data.draw(st.tuples(*[st.integers(*limits)] * axes)) for limits in [(1, 3), (1, 2), (0, 2), (1, 2)]
    )
    inputs, outputs = (groups * data.draw(st.integers(1, 3)) for _ in range(2))
    kind, bias = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[axes - 1], data.draw(st.booleans())
    assume(max(kernel) > 1 or axes == 1)

    def make():
        return nn.Sequential(kind(1, inputs, 1), kind(inputs, outputs, kernel, stride, padding, dilation, groups, bias))

    check(make, (1, *(6, 5, 5)[:axes]), torch.device("cpu"), trials=2, rows=3)


def test_embeddings_and_one_hot_codes(device):
    tokens = torch.randint(5, (3, 18, 4))
    check(lambda: nn.Embedding(5, 3, padding_idx=0), None, device, x=tokens)
    check(
        lambda: Lambda(lambda self, x: functional.one_hot(x, 5) * self.e.weight[:, 0], e=nn.Embedding(5, 1)),
        None,
        device,
        x=tokens,
    )


WEIGHTS = torch.tensor([1.0, 9.0, 3.0], dtype=torch.float64)
LABELS, SHARES = torch.arange(54).view(3, 18) ** 2 % 7 % 3, torch.linspace(0, 9, 162).sin().view(3, 18, 3).double()


@pytest.mark.parametrize(
    ("loss", "y"),
    [
        (nn.CrossEntropyLoss(), LABELS),
        (nn.CrossEntropyLoss(WEIGHTS, ignore_index=1, label_smoothing=0.2), LABELS),
        (nn.CrossEntropyLoss(reduction="none", label_smoothing=0.1), LABELS),
        (nn.CrossEntropyLoss(WEIGHTS, label_smoothing=0.1), SHARES.softmax(2)),
        (nn.CrossEntropyLoss(reduction="none"), SHARES.softmax(2)),
        (nn.NLLLoss(WEIGHTS), LABELS),
        (lambda scores, labels: functional.cross_entropy(scores / 2, labels), LABELS),
        (nn.MultiMarginLoss(), LABELS),
        (nn.BCEWithLogitsLoss(WEIGHTS, pos_weight=WEIGHTS), SHARES.abs()),
        (lambda scores, y: losses.binary_cross_entropy(scores.sigmoid(), y), SHARES.abs()),
        (nn.PoissonNLLLoss(), SHARES.abs()),
        (nn.L1Loss(reduction="sum"), SHARES),
        (nn.SmoothL1Loss(), SHARES),
        (losses.LpLoss(3), SHARES),
        (lambda scores, y: -torch.distributions.Normal(scores, scores.exp()).log_prob(y), SHARES),
    ],
)
def test_losses(loss, y, device):
    x = torch.randn(3, 18, 4, dtype=torch.float64)
    assert_trains_as_alone(lambda: nn.Linear(4, 3), device, stacked=True, optimizer=optim.SGD, loss=loss, x=x, y=y)
