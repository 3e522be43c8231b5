"""Inference on features, against gpytorch's dense matrix."""

import copy
import math

import pytest
import torch
from gpytorch import kernels as K
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.priors import LogNormalPrior
from torch.testing import assert_close

from torchlt import gp
from torchlt._core import memory
from torchlt.gp._inference import low_rank
from torchlt.gp._inference.base import NUDGE, Problem
from torchlt.gp._inference.low_rank import LowRank
from torchlt.gp._kernels.low_rank import features_of

PAIR = torch.Size([2])


def inducing(base, columns=3, **keywords):
    return K.InducingPointKernel(base, torch.randn(5, columns), GaussianLikelihood(), **keywords)


KERNELS = {
    "linear": lambda: K.LinearKernel(ard_num_dims=3),
    "random features": lambda: K.ScaleKernel(K.RFFKernel(4, ard_num_dims=3)),
    "cubic": lambda: K.PolynomialKernel(3),
    "inducing points": lambda: inducing(K.ScaleKernel(K.MaternKernel(active_dims=[1, 2]))),
    "tasks": lambda: K.IndexKernel(2, active_dims=[0]) * K.ScaleKernel(inducing(K.RQKernel(), 2, active_dims=[1, 2])),
    "batch": lambda: K.ConstantKernel(batch_shape=PAIR) + inducing(K.RBFKernel(batch_shape=PAIR)),
}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(low_rank, "_FEWEST_ROWS", 17)
    monkeypatch.setattr(memory, "chunk_length", lambda *_: 1)


def points(*shape, device="cpu"):
    """The first column numbers a task."""
    x = torch.randn(*shape, 3, dtype=torch.float64, device=device)
    x[..., 0] = x[..., 0] > 0
    return x


def problem_of(kernel, noise_shape, device="cpu", n=44):
    x = points(2, n, device=device)
    mean, y = torch.randn(2, 2, n, 3, dtype=torch.float64, device=device)
    noise = 0.1 + torch.rand(noise_shape, dtype=torch.float64, device=device)
    return Problem(kernel.to(device, torch.float64), x, mean, y, noise)


def matrix_of(kernel, x):
    kernel.train().eval()
    if isinstance(kernel, K.ProductKernel):  # gpytorch multiplies through roots, with jitter
        return math.prod(part(x).to_dense() for part in kernel.kernels)
    return kernel(x).to_dense()


def noisy_matrix(problem):
    """(..., outputs, n, n)."""
    noise = problem.noise.expand_as(problem.mean).mT
    return matrix_of(problem.kernel, problem.x)[..., None, :, :] + torch.diag_embed(noise)


def dense_evidence(problem):
    lower = torch.linalg.cholesky(noisy_matrix(problem))
    return torch.distributions.MultivariateNormal(problem.mean.mT, scale_tril=lower).log_prob(problem.y.mT).sum(-1)


@pytest.mark.parametrize("make_kernel", KERNELS.values(), ids=KERNELS)
@pytest.mark.parametrize(("noise_shape", "by_qr"), [((1, 1), False), ((2, 44, 3), False), ((1, 3), True)])
def test_against_the_dense_matrix(make_kernel, noise_shape, by_qr, device, monkeypatch):
    if by_qr:
        monkeypatch.setattr(low_rank, "_MOST_FOR_PRODUCTS", 0)
    problem = problem_of(make_kernel(), noise_shape, device)
    assert LowRank.suits(problem)
    leaves = [*problem.kernel.parameters(), *(tensor.requires_grad_() for tensor in problem[1:5])]
    results = []
    for value in (LowRank().log_evidence(problem), dense_evidence(problem)):
        results.append([value, *torch.autograd.grad(value[0] - 2 * value[1], leaves, materialize_grads=True)])
    assert_close(*results)

    with torch.no_grad():
        posterior = LowRank().posterior(problem)
    new = points(2, 4, device=device).requires_grad_()
    joint = matrix_of(problem.kernel, torch.cat([problem.x, new], -2))[:, None]
    precision = noisy_matrix(problem).inverse()
    alpha = precision @ (problem.y - problem.mean).mT[..., None]
    shift = (joint[..., 44:, :44] @ alpha)[..., 0].mT
    covariance = joint[..., 44:, 44:] - joint[..., 44:, :44] @ precision @ joint[..., :44, 44:]
    variance = covariance.diagonal(dim1=-2, dim2=-1).mT
    moments = posterior.marginals(new)
    assert_close(posterior.log_evidence, results[1][0])
    assert_close([moments.shift, posterior.shift(new), posterior.joint(new)[0]], [shift] * 3)
    assert_close(moments.variance.expand_as(variance), variance)
    assert_close(posterior.joint(new)[1].expand_as(covariance), covariance)
    assert_close(*(torch.autograd.grad((a * b).sum(), new) for a, b in (moments[:2], (shift, variance))))

    alone = 1 / precision.diagonal(dim1=-2, dim2=-1).mT
    left_out = posterior.left_out()
    assert_close(left_out.shift, problem.y - problem.mean - alpha[..., 0].mT * alone)
    assert_close(left_out.variance.expand_as(alone), alone - problem.noise)


@pytest.mark.parametrize("noise", [1e-10, 0.0])
def test_tiny_noise_with_dependent_features(noise):
    """Two copies of a column of ones give 2 · 11ᵀ, whose density is known in closed form."""
    n = 3000
    x = torch.ones(n, 2, dtype=torch.float64)
    kernel = K.LinearKernel().double()
    kernel.variance = x.new_tensor(1.0)
    y = 0.7 + 1e-6 * torch.randn(n, 1, dtype=torch.float64)
    posterior = LowRank().posterior(Problem(kernel, x, 0 * y, y, x.new_full((1, 1), noise)))
    assert (posterior.jitter > 0) == (noise == 0)
    variance = noise + 2 * posterior.jitter
    squares = (y - y.mean()).square().sum() / variance + n * y.mean() ** 2 / (variance + 2 * n)
    volume = (n - 1) * variance.log() + (variance + 2 * n).log() + n * math.log(2 * math.pi)
    assert_close(posterior.log_evidence, -(squares + volume) / 2, rtol=0, atol=1e-5)
    assert_close(posterior.marginals(x[:1]).variance[0, 0], variance / n, rtol=1e-6, atol=0)


def test_no_noise_at_the_inducing_points():
    problem = problem_of(inducing(K.MaternKernel(1.5)), (1, 1))
    problem.x[:, :5] = problem.kernel.inducing_points.detach()
    problem.noise.zero_()
    assert_close(LowRank().log_evidence(problem), dense_evidence(problem))


@pytest.mark.parametrize("name", ["linear", "inducing points"])
def test_a_broken_kernel_is_an_error_or_nan_for_an_optimiser(name):
    problem = problem_of(KERNELS[name](), (1, 1))
    for parameter in problem.kernel.parameters():
        parameter.data.fill_(math.nan)
    assert LowRank().log_evidence(problem, strict=False).isnan().all()
    with pytest.raises((ValueError, RuntimeError), match=r"NaN|finite"):
        LowRank().log_evidence(problem)


def test_only_known_kernels_suit():
    class Shifted(K.LinearKernel):
        pass

    for kernel in (K.RBFKernel() + K.LinearKernel(), Shifted(), K.RFFKernel(20), K.PolynomialKernel(1.5)):
        assert not LowRank.suits(problem_of(kernel, (1, 1)))
    assert not LowRank.suits(problem_of(K.LinearKernel(), (1, 1))._replace(noise=None))


@pytest.mark.parametrize("groups", [1, 3])
@torch.no_grad()
def test_information(groups):
    problem = problem_of(inducing(K.RBFKernel()), (1, groups))
    raw = problem.kernel.base_kernel.raw_lengthscale

    def nudge(coordinate):
        raw.fill_(NUDGE * (coordinate == 0))
        noise = problem.noise + NUDGE * (coordinate == 1)
        return problem._replace(noise=noise, mean=problem.mean + NUDGE * (coordinate == 2)), coordinate == 0

    start = problem._replace(kernel=copy.deepcopy(problem.kernel))
    matrix = noisy_matrix(start)
    alpha = matrix.inverse() @ (problem.y - problem.mean).mT[..., None]
    changes = torch.cat([(noisy_matrix(nudge(k)[0]) - matrix) @ alpha / NUDGE for k in range(3)], -1)
    expected = (changes.mT @ matrix.inverse() @ changes).sum(1) / 2
    expected[:, 2, 2] = matrix.inverse().sum((1, 2, 3))
    assert_close(LowRank().information(problem, nudge, 3), expected, rtol=1e-3, atol=1e-3)


def test_regression_on_more_rows_than_a_matrix_could_hold(monkeypatch):
    monkeypatch.undo()
    x = torch.randn(200_000, 3, dtype=torch.float64)
    slopes = x.new_tensor([1.0, -2.0, 0.5])
    model = gp.GPRegression(x, x @ slopes + 0.1 * torch.randn(len(x)), kernel=K.LinearKernel()).fit()
    assert model.report.converged
    assert_close(model.noise_variance.item(), 0.01, rtol=0.02, atol=0)
    assert_close(model.predict(x[:5]).mean, x[:5] @ slopes, rtol=0, atol=0.005)


@pytest.mark.parametrize("base", [K.RBFKernel, K.MaternKernel])
def test_second_derivatives_of_predictions(base):
    x = points(30)
    model = gp.GPRegression(x, x[:, 1].sin(), kernel=inducing(base()))

    def total(new):
        prediction = model.predict(new[None])
        return (prediction.mean + prediction.variance).sum()

    slope = torch.func.grad(total)
    step = 1e-5 * x[1]
    change = (slope(x[0] + step) - slope(x[0] - step)) / 2
    assert_close(torch.func.jacrev(slope)(x[0]) @ step, change, rtol=1e-5, atol=1e-12)


def test_crowded_inducing_points_give_the_same_features_with_and_without_gradients():
    kernel = K.InducingPointKernel(K.RBFKernel(), torch.linspace(-1, 1, 13), GaussianLikelihood()).double()
    x = torch.linspace(-3, 3, 50, dtype=torch.float64)[:, None]
    with torch.no_grad():
        expected = features_of(kernel, x).root
    assert_close(features_of(kernel, x).root, expected)


def test_the_gradient_reaches_a_network_in_a_closure():
    net = torch.nn.Linear(3, 3).double()

    class Deep(K.RBFKernel):
        def forward(self, x1, x2, **params):
            return super().forward(net(x1), net(x2), **params)

    kernel = inducing(Deep())
    x = points(44).requires_grad_()
    y = torch.randn(44, dtype=torch.float64)
    model = gp.GPRegression(x, y, kernel=kernel, noise_variance=0.25)
    leaves = [net.weight, x, kernel.inducing_points, model.raw_noise, model.mean.raw_constant]
    found = torch.autograd.grad(model.log_evidence(), leaves)
    matrix = matrix_of(kernel, x) + model.noise_variance * torch.eye(44)
    expected = torch.distributions.MultivariateNormal(model.mean(x), matrix).log_prob(y)
    assert_close(found, torch.autograd.grad(expected, leaves))


def test_an_offset_of_zero_has_a_finite_gradient():
    kernel = K.PolynomialKernel(2)
    kernel.offset = 0.0
    gp.GPRegression(points(44), torch.randn(44), kernel=kernel).log_evidence().backward()
    assert kernel.raw_offset.grad == 0


def test_a_fit_follows_the_stored_values_of_a_transformed_prior():
    x, y = points(44), torch.randn(44)
    first, second = (
        gp.GPRegression(x, y, kernel=K.LinearKernel(variance_prior=LogNormalPrior(centre, 0.001)))
        for centre in (-1.0, 0.0)
    )
    second.load_state_dict(first.state_dict())
    assert second.fit().kernel.variance.log().item() == pytest.approx(-1, abs=0.01)


def test_the_variance_keeps_its_curvature_at_an_inducing_point():
    x = points(44)
    kernel = K.InducingPointKernel(K.RBFKernel(), x[:12].clone(), GaussianLikelihood())
    model = gp.GPRegression(x, torch.randn(44), kernel=kernel)
    hessian = torch.func.hessian(lambda point: model.predict(point[None]).variance.sum())
    for point in x[:12]:
        assert_close(hessian(point), hessian(point + 1e-5), rtol=0, atol=1e-3)
