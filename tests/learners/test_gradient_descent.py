"""Each trial equals that model trained alone, from the same weights and batches."""

import copy
import itertools
import random
from functools import partial

import pytest
import scipy.stats
import torch
from torch import nn, optim

from tests.learners.descent import TRIALS, Lambda, N, assert_trains_as_alone, mlp
from torchlt import losses
from torchlt._ensemble import optimizers
from torchlt._ensemble.batches import batch_rows
from torchlt.learners import GradientDescent

pytestmark = pytest.mark.filterwarnings("ignore:trials train one by one")


def count_calls(self, x):
    self.calls += self.training
    return x * (1 + self.calls / 10)


def rebind_buffer(self, x):
    if self.training:
        self.level = 0.9 * self.level + 0.1 * x.detach().mean()
    return x - self.level


def tied():
    model = mlp(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6))
    model[4].weight = model[2].weight
    return model


def clipped(parameters, lr):
    optimizer = optim.SGD(parameters, lr=lr)
    optimizer.register_step_pre_hook(
        lambda *args: nn.utils.clip_grads_with_norm_(parameters, 0.01, parameters[0].grad.norm())
    )
    return optimizer


def grouped(parameters, lr):
    decayed, others = ([p for p in parameters if (p.ndim > 1) == matrices] for matrices in (True, False))
    return optim.AdamW([{"params": decayed, "weight_decay": 0.5}, {"params": others, "weight_decay": 0}], lr=lr)


@pytest.mark.parametrize(
    "optimizer",
    [
        *sorted(optimizers._ELEMENTWISE, key=str),
        partial(optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.1),
        partial(optim.Adam, amsgrad=True, eps=0.1),
        partial(optim.Adagrad, initial_accumulator_value=0.3),
        grouped,
    ],
)
def test_elementwise_optimisers_are_stacked(optimizer, device):
    assert_trains_as_alone(mlp, device, stacked=True, optimizer=optimizer)


@pytest.mark.parametrize("optimizer", [optim.Adafactor, partial(optim.LBFGS, max_iter=3), clipped])
def test_other_optimisers_run_trial_by_trial(optimizer, device):
    assert_trains_as_alone(mlp, device, stacked=False, optimizer=optimizer)


STACKABLE = {
    "batch norm": lambda: mlp(nn.BatchNorm1d(6)),
    "batch norm in eval mode": lambda: mlp(nn.BatchNorm1d(6).eval()),
    "layer norm": lambda: mlp(nn.LayerNorm(6)),
    "convolution": lambda: mlp(nn.Unflatten(1, (2, 3)), nn.Conv1d(2, 2, 3, padding=1), nn.Flatten()),
    "tied weights": tied,
    "a layer used twice": lambda: mlp(layer := nn.Linear(6, 6), nn.Tanh(), layer),
    "frozen layer": lambda: mlp(nn.Linear(6, 6).requires_grad_(False)),
    "unused parameter": lambda: mlp(Lambda(lambda self, x: x, spare=nn.Parameter(torch.randn(2)))),
    "random buffer": lambda: mlp(Lambda(lambda self, x: x * self.gain, gain=nn.Buffer(torch.rand(6)))),
}
WIDTHS = itertools.cycle([2, 3, 3, 3, 3])
UNSTACKABLE = {
    "parametrisation": lambda: mlp(nn.utils.parametrizations.weight_norm(nn.Linear(6, 6))),
    "branch on values": lambda: mlp(Lambda(lambda self, x: x if x.sum() > 0 else -x)),
    "cumulative batch norm": lambda: mlp(nn.BatchNorm1d(6, momentum=None)),
    "random attribute": lambda: mlp(Lambda(lambda self, x: x * self.gain.to(x), gain=torch.rand(6))),
    "random slope": lambda: mlp(nn.LeakyReLU(random.random())),
    "an occasional other width": lambda: mlp(nn.Linear(6, width := next(WIDTHS)), nn.Linear(width, 6)),
    "rebound buffer": lambda: mlp(Lambda(rebind_buffer, level=nn.Buffer(torch.zeros(())))),
    "python state": lambda: mlp(Lambda(count_calls, calls=0)),
}


@pytest.mark.parametrize("name", [*STACKABLE, *UNSTACKABLE])
@pytest.mark.parametrize("batch_size", [None, 5])
def test_modules(name, batch_size, device):
    assert_trains_as_alone((STACKABLE | UNSTACKABLE)[name], device, stacked=name in STACKABLE, batch_size=batch_size)


@pytest.mark.parametrize(
    "loss",
    [
        losses.MSELoss(reduction="sum"),
        losses.BCEWithLogitsLoss(pos_weight=torch.tensor([3.0])),
        losses.BCEWithLogitsLoss(reduction="none"),
        nn.HuberLoss(),
        lambda prediction, target: (prediction - target).square().mean().sqrt(),
    ],
)
def test_losses_keep_their_reduction(loss, device):
    assert_trains_as_alone(mlp, device, stacked=True, optimizer=optim.SGD, loss=loss)


def test_class_weights_normalise_within_each_trial(device):
    loss, labels = nn.CrossEntropyLoss(torch.tensor([1.0, 9.0, 3.0]).double()), torch.randint(3, (TRIALS, N))
    assert_trains_as_alone(lambda: nn.Linear(4, 3), device, stacked=True, optimizer=optim.SGD, loss=loss, y=labels)


def test_dropout_differs_between_trials_and_matches_in_distribution(device):
    start, x, y = mlp(nn.Dropout(0.5)), torch.randn(1, N, 4, device=device), torch.randn(1, N, device=device)

    def outputs(optimizer):
        learner = GradientDescent(lambda: copy.deepcopy(start), losses.MSELoss(), steps=12, optimizer=optimizer, lr=0.1)
        return learner.fit(x.expand(100, -1, -1), y.expand(100, -1)).on_shared(x[0, :1]).detach().flatten().cpu()

    together, apart = outputs(optim.SGD), outputs(type("Subclass", (optim.SGD,), {}))
    assert len(together.unique()) == 100 and scipy.stats.ks_2samp(together, apart).pvalue > 1e-3


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.LazyLinear(6),
        lambda: nn.utils.spectral_norm(nn.Linear(6, 6)),
        lambda: Lambda(lambda self, x: x * random.random()),
        lambda: Lambda(lambda self, x: self.cell(x[:, None])[0][:, 0], cell=nn.LSTM(6, 6, batch_first=True)),
    ],
)
def test_awkward_layers_still_train(layer, device):
    x, y = torch.randn(2, N, 4, device=device), torch.full((2, N), 3.0, device=device)
    fits = GradientDescent(lambda: mlp(layer()), losses.MSELoss(), steps=60, lr=0.05).fit(x, y)
    assert (fits(x) - 3).abs().mean() < 1.5


@pytest.mark.parametrize("optimizer", [optim.Adam, optim.Adafactor])
def test_the_callers_autocast_changes_nothing(optimizer):
    learner, x, y = (
        GradientDescent(mlp, nn.MSELoss(), steps=5, optimizer=optimizer),
        torch.randn(2, N, 4),
        torch.randn(2, N),
    )
    with torch.autocast("cpu"):
        fits = learner.fit(x, y)
    assert fits(x).equal(learner.fit(x, y)(x))


def test_a_shared_backbone_is_left_as_it_was():
    backbone = nn.BatchNorm1d(4).requires_grad_(False).eval()
    for optimizer in (optim.Adam, optim.Adafactor):
        learner = GradientDescent(lambda: nn.Sequential(backbone, mlp()), nn.MSELoss(), steps=2, optimizer=optimizer)
        learner.fit(torch.randn(2, N, 4), torch.randn(2, N))
    assert backbone.num_batches_tracked == 0 and not backbone.training


def test_batches_cover_each_epoch_once():
    rows = torch.cat(list(itertools.islice(batch_rows(2, 12, 4, 0, torch.device("cpu")), 6)), 1).view(2, 2, 12)
    assert (rows.sort().values == torch.arange(12)).all() and len(rows.flatten(0, 1).unique(dim=0)) == 4


def test_bad_recipes():
    model, data = mlp(), (torch.randn(2, N, 4), torch.ones(2, N))
    with pytest.raises(TypeError, match="builds a new module"):
        GradientDescent(model, nn.MSELoss(), steps=1)
    with pytest.raises(ValueError, match="share parameters"):
        GradientDescent(lambda: model, nn.MSELoss(), steps=1).fit(*data)
    with pytest.raises(ValueError, match="no gradient"):
        GradientDescent(mlp, losses.ZeroOneLoss(0.0), steps=1).fit(*data)
    with pytest.raises(ValueError, match="lr="):
        GradientDescent(mlp, nn.MSELoss(), steps=1, optimizer=partial(optim.SGD, lr=0.5))
