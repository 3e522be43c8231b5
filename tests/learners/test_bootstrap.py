import numpy as np
import pytest
import torch

from torchlt import learners, losses, problems, risk
from torchlt.learners._bootstrap import Bootstrap


def data(kind):
    x = torch.randn(60, 4, dtype=torch.float64)
    y = x.sum(1) + torch.randn(60, dtype=torch.float64)
    if kind == "far from 0":
        x, y = x + 1e6, y - 1e5
    elif kind == "rare category":
        x[:, 0] = torch.arange(60) == 0
    elif kind == "nearly constant":
        x[:, 0] = 1 + (torch.arange(60) == 0)
    elif kind == "collinear":
        x[:, 0] = x[:, 1]
    elif kind == "outlier":
        x[0], y[0] = 1e4 * x[0], 1e9
    elif kind == "two targets":
        y = torch.stack([y, x[:, 0] ** 2], 1)
    return x, y


def by_numpy(x, y, ridge, intercept):
    x, y = x.cpu().numpy(), y.cpu().numpy().reshape(len(y), -1)
    x_mean, y_mean = x.mean(0) * intercept, y.mean(0) * intercept
    design = np.vstack([x - x_mean, ridge**0.5 * np.eye(4)])
    weight = np.linalg.lstsq(design, np.vstack([y - y_mean, np.zeros((4, y.shape[1]))]), rcond=1e-12)[0]
    return weight, y_mean - x_mean @ weight


@pytest.mark.parametrize("ridge", [0.0, 2.0])
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize(
    "kind", ["plain", "far from 0", "rare category", "nearly constant", "collinear", "outlier", "two targets"]
)
def test_each_fit_is_that_of_its_sample(kind, intercept, ridge, device):
    problem = problems.Population(*data(kind))
    bootstrap = Bootstrap.if_faster(learners.LeastSquares(ridge=ridge, intercept=intercept), problem, 45, device)
    torch.manual_seed(1)
    fits = bootstrap.fit(problem.draw_rows(12, 45, device))
    torch.manual_seed(1)
    for x, y, weight, bias in zip(*problem.draw(12, 45, device)[:2], fits.weight, fits.bias, strict=False):
        for ours, theirs in zip((weight, bias), by_numpy(x, y, ridge, intercept), strict=True):
            np.testing.assert_allclose(ours.cpu(), theirs, rtol=0, atol=1e-7 * abs(theirs).max())


def test_a_subclass_keeps_its_own_fit_and_gives_the_same_terms(device):
    class Counting(learners.LeastSquares):
        calls = 0

        def fit_block(self, x, y, seed):
            Counting.calls += 1
            return super().fit_block(x, y, seed)

    problem, settings = problems.Population(*data("plain")), {"size": 30, "trials": 2000, "device": device}
    fast, slow = (
        risk.bias_variance(kind(features=torch.tanh), problem, losses.MSELoss(), **settings)
        for kind in (learners.LeastSquares, Counting)
    )
    assert Counting.calls
    for name, term in fast.terms().items():
        assert abs(term.value - slow.terms()[name].value) < 5 * term.stderr
