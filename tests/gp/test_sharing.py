"""Models that hold the same kernel."""

import pickle

import gpytorch
import pytest
import torch
from gpytorch import kernels as K
from torch.testing import assert_close

from torchlt.gp import GPClassification, GPRegression

X = torch.linspace(0, 3, 25, dtype=torch.float64)
WAVE, LINE = (5 * X).sin(), 2 * X


def unpickled(kernel, model):
    return pickle.loads(pickle.dumps((kernel, model)))


@pytest.mark.parametrize("held", [lambda *both: both, unpickled])
@pytest.mark.parametrize(
    "other_use",
    [
        lambda kernel: GPRegression(X, LINE, kernel=kernel).fit(),
        lambda kernel: GPRegression(X, LINE, kernel=kernel + K.LinearKernel()).fit(),
        lambda kernel: GPRegression(X, LINE, kernel=kernel.base_kernel).fit(),
        lambda kernel: GPClassification(X, X > 1, kernel=kernel).fit(),
        lambda kernel: GPRegression(X, LINE, kernel=kernel).load_state_dict(
            GPRegression(X, LINE, kernel=K.ScaleKernel(K.RBFKernel())).state_dict()
        ),
    ],
)
def test_an_earlier_model_keeps_its_values(held, other_use):
    kernel = K.ScaleKernel(K.RBFKernel())
    kernel, first = held(kernel, GPRegression(X, WAVE, kernel=kernel).fit())
    assert first.kernel is kernel
    before, length = first.predict(X + 0.05), kernel.base_kernel.lengthscale.item()
    other_use(kernel)
    assert kernel.base_kernel.lengthscale.item() != length
    assert_close(vars(first.predict(X + 0.05)), vars(before), rtol=0, atol=0)
    assert first.fit().kernel.base_kernel.lengthscale.item() == pytest.approx(length, rel=0.05)


def test_models_made_together_are_each_fitted_in_place_in_their_turn():
    parts = {"kernel": K.ScaleKernel(K.RBFKernel()), "mean": gpytorch.means.ConstantMean()}
    first, second = GPRegression(X, WAVE, **parts), GPRegression(X, LINE, **parts)
    before = first.fit().predict(X)
    assert second.fit().kernel is parts["kernel"] and second.mean is parts["mean"]
    assert_close(vars(first.predict(X)), vars(before))


def test_a_users_optimiser_reaches_the_kernel():
    kernel = K.RBFKernel()
    models = [GPRegression(X, y, kernel=kernel) for y in (WAVE, -WAVE)]
    optimizer, before = torch.optim.SGD(kernel.parameters(), 0.001), models[0].predict(X).mean
    (-sum(model.log_evidence() for model in models)).backward()
    optimizer.step()
    assert all(model.kernel is kernel for model in models) and not models[0].predict(X).mean.equal(before)


class Indirect(K.Kernel):
    """It reaches its network by a list and a bound method, and keeps a tensor in a list."""

    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(1, 1)
        self.parts, self.embed, self.heights = [self.net], self.stretch, [torch.ones(25)]

    def stretch(self, x):
        return self.parts[0](x)

    def forward(self, x1, x2, **params):
        first, second = (self.heights[0][(8 * x).long().clamp(0, 24)] for x in (x1, x2))
        return first * second.mT * (-(self.embed(x1) - self.embed(x2).mT).square()).exp()


def test_copies_and_freshness_follow_lists_and_bound_methods():
    kernel = Indirect()
    first = GPRegression(X, WAVE, kernel=kernel).fit()
    before = first.predict_mean(X)
    GPRegression(X, LINE, kernel=kernel).fit()
    assert first.predict_mean(X).equal(before)
    first.kernel.heights[0][3] = 0.0
    assert not first.predict_mean(X).equal(before)
