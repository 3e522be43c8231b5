"""Recipes whose effects a recording could miss. Each must still equal a plain loop."""

import copy
import functools
import typing
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.stats
import torch
from torch import nn, optim
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from tests.learners.descent import Lambda, N, assert_trains_as_alone, mlp, plain_loop
from torchlt import losses, problems, risk
from torchlt.learners import Function, GradientDescent

pytestmark = pytest.mark.filterwarnings("ignore:.*(one by one|one trial at a time)")
X = torch.linspace(-3, 40, 3 * N * 4).sin().view(3, N, 4)
Y = X.sum(2, keepdim=True)


def one_memory():
    model = mlp(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6)).double()
    model[4].weight = nn.Parameter(model[2].weight.T)
    return model


def under_autocast(self, x):
    with torch.autocast("cpu"):
        return self.layer(x).float()


@pytest.mark.parametrize(
    ("make", "dtype", "optimizer"),
    [
        (lambda: nn.Linear(4, 64), torch.bfloat16, optim.SGD),
        (lambda: nn.Linear(4, 64), torch.float16, optim.SGD),
        (lambda: Lambda(under_autocast, layer=nn.Linear(4, 64)), torch.float32, optim.Adam),
        (lambda: Lambda(under_autocast, layer=nn.Linear(4, 64)), torch.float32, optim.Adafactor),
    ],
)
def test_low_precision(make, dtype, optimizer):
    start, y, loss = make().to(dtype), Y.expand(-1, -1, 64), losses.MSELoss(reduction="sum")
    scaled = lambda output, y: loss(output, y) / N  # noqa: E731
    fits = GradientDescent(lambda: copy.deepcopy(start), scaled, steps=40, optimizer=optimizer).fit(X, y)
    plain_loop(start, scaled, [(X[0].to(dtype), y[0].to(dtype))] * 40, optimizer)
    torch.testing.assert_close(fits[0].state_dict(), start.state_dict(), rtol=0, atol=0.03)


def test_a_mixed_precision_loop_in_a_function_sees_its_updates():
    def fit(x, y):
        model = Lambda(under_autocast, layer=nn.Linear(4, 1))
        plain_loop(model, nn.MSELoss(), [(x, y[:, None])] * 300, optim.Adam)
        return model

    result = risk.risk_gap(
        Function(fit), problems.Population(X[0], Y[0]), nn.MSELoss(), sizes=[30], trials=1, device="cpu"
    )
    assert result.empirical.item() < 0.05


def test_two_parameters_in_one_memory_stay_tied():
    fits = GradientDescent(one_memory, nn.MSELoss(), steps=5).fit(X, Y)
    assert fits[1][4].weight.equal(fits[1][2].weight.T) and "share memory" in fits.one_by_one


@pytest.mark.parametrize(
    "function",
    [
        lambda self, x: x * torch.linalg.det(self.w),
        lambda self, x: x + x.new_zeros(6).index_fill(0, x.new_ones(1).long(), self.w[0, 1].detach() + x.mean()),
        lambda self, x: x / torch.DoubleTensor([x.detach().abs().max()]),
    ],
)
def test_operations_that_batch_wrongly_or_hide_a_read(function):
    make = lambda: mlp(Lambda(function, w=nn.Parameter(torch.randn(3, 3))))  # noqa: E731
    assert_trains_as_alone(make, torch.device("cpu"), stacked=False)


@pytest.mark.parametrize("trials", [1, 2])
def test_kernels_that_count_on_their_layout(trials, device):
    x, y = torch.randn(trials, 18, 1, 3, 3, dtype=torch.float64), torch.randint(2, (trials, 18, 3, 3))

    def loss(scores, y):
        return (
            functional.cross_entropy(scores, y)
            + functional.binary_cross_entropy(scores[:, 0].sigmoid(), y.double()).sqrt()
        )

    assert_trains_as_alone(lambda: nn.Conv2d(1, 2, 1), device, stacked=True, loss=loss, x=x, y=y, batch_size=None)


class Thawing(optim.lr_scheduler.LRScheduler):
    def get_lr(self):
        self.optimizer.param_groups[0]["params"][0].requires_grad_(self.last_epoch >= 4)
        return self.base_lrs


def by_own_norm(parameters, lr):
    return optim.SGD(parameters, lr=lr * parameters[0].norm().item())


def freezing(parameters, lr):
    parameters[0].requires_grad_(False)
    return optim.SGD(parameters[1:], lr=lr)


@pytest.mark.parametrize("recipe", [{"scheduler": Thawing}, {"optimizer": by_own_norm}, {"optimizer": freezing}])
def test_optimisers_and_schedulers_that_reach_into_the_model(recipe, device):
    assert_trains_as_alone(mlp, device, stacked=False, **recipe)


def test_a_scheduler_that_anneals_the_augmentation(device):
    settings = SimpleNamespace(strength=0.0)

    def rate(step):
        settings.strength = step % 4 / 4
        return 1.0

    scheduler = functools.partial(optim.lr_scheduler.LambdaLR, lr_lambda=rate)
    assert_trains_as_alone(mlp, device, stacked=False, scheduler=scheduler, augment=lambda x: x + settings.strength)


COIN = scipy.stats.uniform()
COIN.random_state = np.random.default_rng(0)


@functools.cache
def cached_generator():
    return np.random.default_rng(0)


@pytest.mark.parametrize(
    "draw", [lambda: COIN.rvs(), lambda: cached_generator().random(), lambda: np.random.default_rng().random()]
)
def test_an_augmentation_with_a_hidden_generator_is_not_frozen(draw):
    start = mlp()
    learner = GradientDescent(
        lambda: copy.deepcopy(start), nn.MSELoss(), steps=40, augment=lambda x: -x if draw() < 0.3 else x
    )
    assert len(learner.fit(X[[0] * 3], Y[[0] * 3]).on_shared(X[0, :1]).unique()) == 3


def test_dropout_is_stacked_in_any_layout_but_not_under_checkpointing():
    def reason(function):
        return GradientDescent(lambda: mlp(Lambda(function)), nn.MSELoss(), steps=1).fit(X, Y).one_by_one

    assert reason(lambda self, x: functional.dropout(x.T, 0.5).T) is None
    assert "generator" in reason(lambda self, x: checkpoint(functional.dropout, x, 1e-4, use_reentrant=False))


def test_classes_with_descriptors_and_type_hints_are_left_as_they_were(device):
    class Dispatching(nn.Module):
        @functools.singledispatchmethod
        def scale(self, x):
            return x if isinstance(x, typing.Sequence) else 2 * x

        def forward(self, x):
            return self.scale(x)

    assert_trains_as_alone(lambda: mlp(Dispatching()), device, stacked=True)
    assert isinstance(vars(Dispatching)["scale"], functools.singledispatchmethod)


def test_a_log_is_hidden_from_other_trials_and_kept_for_the_user():
    log = []

    def loss(output, y):
        log.append(len(log))
        return (output - y).square()

    learner = GradientDescent(mlp, loss, steps=2)
    risk.risk_gap(learner, problems.Population(X[0], Y[0]), nn.MSELoss(), sizes=[5], trials=3)
    assert log == [0, 1] * 3


def test_more_trials_keep_the_earlier_ones_if_predictions_are_random():
    learner = GradientDescent(lambda: mlp(Lambda(lambda self, x: functional.dropout(x))), nn.MSELoss(), steps=1)
    few, more = (
        risk.risk_gap(learner, problems.Holdout(X[0], Y[0]), nn.MSELoss(), sizes=[5], trials=n) for n in (2, 7)
    )
    torch.testing.assert_close(few.true, more.true[:, :2])


def test_an_ignored_row_may_have_no_finite_score(device):
    x, y = torch.randn(2, 18, 4, dtype=torch.float64), torch.randint(3, (2, 18))
    x[1, 3, 0], y[1, 3] = 99, -100

    def masked(self, x):
        return self.layer(x) + torch.where(x[:, :1] == 99, -torch.inf, 0.0)

    make = lambda: Lambda(masked, layer=nn.Linear(4, 3))  # noqa: E731
    assert_trains_as_alone(make, device, stacked=True, loss=losses.CrossEntropyLoss(), x=x, y=y)
