"""float64, Matérn-5/2 with 8 lengthscales unless named; the floor is the algebra at the rate of a large product."""

import importlib.util
from functools import partial

import gpytorch
import numpy as np
import torch
from gpytorch import kernels
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, ExpSineSquared, Matern, RationalQuadratic, WhiteKernel

from benchmarks.harness import (
    answer_and_time,
    at_least,
    compare,
    duration,
    measure,
    product_floor,
    report,
    time_once,
    verdict,
)
from torchlt import gp

FORCED, START = "gpytorch, Cholesky forced", float(np.log(2))


class Peer(gpytorch.models.ExactGP):
    def __init__(self, x, y, kernel):
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        self.kernel, self.mean = kernel, gpytorch.means.ZeroMean()
        self.to(x).likelihood.noise = x.new_tensor(0.01)

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))


def make_data(n, device):
    x = torch.rand(n, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(n))
    y = (5 * x[:, 0] * x[:, 1]).sin() + (3 * x[:, 2]).cos() + x[:, 3:6].sum(1).square() / 4 - 1
    return x.to(device), (y + 0.1 * torch.randn(n, dtype=x.dtype, generator=torch.Generator().manual_seed(0))).to(
        device
    )


def matern():
    return kernels.ScaleKernel(kernels.MaternKernel(2.5, ard_num_dims=8))


def composite():
    return kernels.ScaleKernel(kernels.RQKernel(ard_num_dims=8)) + kernels.LinearKernel()


def with_no_closed_form():
    return kernels.ScaleKernel(kernels.PiecewisePolynomialKernel(ard_num_dims=8).initialize(lengthscale=3.0))


def ours_on(x, y, kernel):
    return gp.GPRegression(x, y, kernel=kernel, mean=gpytorch.means.ZeroMean(), noise_variance=0.01)


def with_gradient(value, model):
    return value.item(), torch.autograd.grad(value, list(model.kernel.parameters()))[-1].cpu()


def peer_step(model, kind, forced):
    with gpytorch.settings.max_cholesky_size(10**9 if forced else 800):
        value = kind(model.likelihood, model)(model(*model.train_inputs), model.train_targets)
        return with_gradient(value * len(model.train_targets), model)


def scikit_learn(x, y, **options):
    kernel = ConstantKernel(START) * Matern([START] * 8, nu=2.5) + WhiteKernel(0.01)
    return GaussianProcessRegressor(kernel, **options).fit(x.cpu().numpy(), y.cpu().numpy())


def same_evidence(ours, theirs):
    assert abs(ours[0] - theirs[0]) < 1e-3
    gradient = theirs[1]
    if isinstance(gradient, np.ndarray):
        # scikit-learn's is to log lengthscales, and ours to raw values of 0, where softplus has slope ½.
        gradient = torch.tensor(gradient[None, 1:9]) / (2 * START)
    if isinstance(gradient, torch.Tensor):
        torch.testing.assert_close(ours[1].double(), gradient.double(), rtol=1e-4, atol=1e-4)


def time_evidence(n, make_kernel, device, label="evidence and gradient", every_peer=False):
    x, y = make_data(n, device)
    model, peer = ours_on(x, y, make_kernel()), Peer(x, y, make_kernel())
    step, theirs = lambda: with_gradient(model.log_evidence(), model), gpytorch.mlls.ExactMarginalLogLikelihood
    peers = {FORCED: partial(peer_step, peer, theirs, True)}
    if every_peer and n <= 4096:
        fitted = scikit_learn(x, y, optimizer=None)
        peers["scikit-learn"] = partial(fitted.log_marginal_likelihood, fitted.kernel_.theta, eval_gradient=True)
    times = compare(f"{label}, n = {n:,}", device, step, peers, same_evidence, product_floor(n**3, device), rounds=3)
    if every_peer:
        loose = partial(peer_step, peer, theirs, False)
        name = f"gpytorch's defaults, {abs(loose()[0] - step()[0]):,.0f} nats off"
        report(f"{label}, n = {n:,}", time_once(step, device), name, time_once(loose, device))
        drop_in = partial(peer_step, peer, gp.ExactMarginalLogLikelihood, False)
        compare(
            f"the same by the drop-in, n = {n:,}", device, drop_in, {FORCED: peers[FORCED]}, same_evidence, rounds=3
        )
    return times


def time_memory(model, device):
    def step():
        value = model.log_evidence()
        value.backward()
        return value.item()

    n = len(model.x)
    (value, peak), seconds = answer_and_time(partial(measure, step, device), device)
    assert np.isfinite(value)
    assert all(parameter.grad.isfinite().all() for parameter in model.kernel.parameters())
    report(f"evidence and gradient, n = {n:,}: {peak * 1e6 / (8 * n * n):.2f} matrices at the peak", seconds)
    return seconds


def time_prediction(n, device):
    (x, y), new = make_data(n, device), make_data(4096, device)[0] + 0.01

    def ours():
        prediction = ours_on(x, y, matern()).predict(new)
        return prediction.mean, prediction.variance

    @torch.no_grad()
    def theirs():
        with gpytorch.settings.max_cholesky_size(10**9):
            posterior = Peer(x, y, matern()).eval()(new)
            return posterior.mean, posterior.variance

    agree, floor = (
        partial(torch.testing.assert_close, rtol=1e-5, atol=1e-6),
        product_floor(n**3 / 3 + n * n * 4096, device),
    )
    compare(f"mean and variance at 4,096 points, n = {n:,}", device, ours, {FORCED: theirs}, agree, floor, rounds=3)


def with_botorch(x, y):
    import botorch  # it changes gpytorch's global settings, so it comes last

    parts = {"covar_module": matern(), "mean_module": gpytorch.means.ZeroMean(), "outcome_transform": None}
    model = botorch.models.SingleTaskGP(x, y[:, None], likelihood=gpytorch.likelihoods.GaussianLikelihood(), **parts)
    mll = botorch.fit.fit_gpytorch_mll(gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)).train()
    return mll(model(x), y).item() * len(y)


def time_fit(n, device):
    (x, y), optima = make_data(n, device), {}
    peers = {"scikit-learn": lambda: scikit_learn(x, y).log_marginal_likelihood_value_} if device.type == "cpu" else {}
    if importlib.util.find_spec("botorch"):
        peers["BoTorch"] = partial(with_botorch, x, y)
    seconds = time_once(lambda: optima.update(ours=ours_on(x, y, matern()).fit(progress=False).report), device)
    for name, peer in peers.items():
        theirs = time_once(lambda peer=peer: optima.update(theirs=peer()), device)
        lead = optima["ours"].log_evidence.item() - optima["theirs"]
        assert lead > -0.5
        report(
            f"whole fit, n = {n:,}: {optima['ours'].evaluations} full evaluations, {lead:+.2f} nats",
            seconds,
            name,
            theirs,
        )


def time_mauna_loa(device):
    """The composite kernel of Rasmussen and Williams on the monthly record, from the same starting values."""
    from statsmodels.datasets import co2

    series = co2.load_pandas().data["co2"].resample("MS").mean().dropna()
    x, y = (series.index.year + (series.index.month - 1) / 12).to_numpy()[:, None], (series - series.mean()).to_numpy()

    def scaled(variance, kernel, lengthscale):
        next(part for part in kernel.modules() if getattr(part, "has_lengthscale", 0)).lengthscale = lengthscale
        return kernels.ScaleKernel(kernel).initialize(outputscale=variance)

    def ours():
        yearly = kernels.PeriodicKernel().initialize(period_length=1.0, lengthscale=1.0)
        yearly.raw_period_length.requires_grad_(False)
        kernel = scaled(2500.0, kernels.RBFKernel(), 50.0) + scaled(4.0, kernels.RBFKernel() * yearly, 100.0)
        kernel += scaled(0.25, kernels.RQKernel().initialize(alpha=1.0), 1.0) + scaled(0.01, kernels.RBFKernel(), 0.1)
        return ours_on(torch.tensor(x, device=device), y, kernel).fit(progress=False).report.log_evidence.item()

    def theirs():
        kernel = 2500 * RBF(50) + 4 * RBF(100) * ExpSineSquared(1, 1, periodicity_bounds="fixed")
        kernel += 0.25 * RationalQuadratic(1, 1) + 0.01 * RBF(0.1) + WhiteKernel(0.01)
        return GaussianProcessRegressor(kernel).fit(x, y).log_marginal_likelihood_value_

    agree = partial(np.testing.assert_allclose, rtol=0, atol=0.05)
    compare(f"whole fit, Mauna Loa, n = {len(x)}", device, ours, {"scikit-learn": theirs}, agree, rounds=3)


def run(device):
    on_card = device.type == "cuda"
    large = 16_384 if on_card else 2048
    for n in (256, 1000, 4096) if on_card else (64, 300, 1000):
        time_evidence(n, matern, device)
    time_evidence(large, matern, device, every_peer=True)
    time_evidence(large, composite, device, "the same, rational quadratic + linear")
    time_evidence(large, with_no_closed_form, device, "the same, piecewise polynomial")
    for n in (16_384, 90_000) if on_card else (8192,):
        time_memory(ours_on(*make_data(n, device), matern()), device)
    time_prediction(large, device)
    time_mauna_loa(device)
    time_fit(4096 if on_card else 2000, device)


def evidence_target(device, small):
    n = 200 if small else 16_384
    times = time_evidence(n, matern, device)
    at_least(f"GP evidence and gradient, n = {n:,}", times[FORCED] / times["ours"], 3.5, f"× {FORCED}")


def size_target(device, small):
    n = 500 if small else 90_000
    seconds = time_memory(ours_on(*make_data(n, device), matern()), device)
    verdict(True, f"GP evidence and gradient, n = {n:,}: {duration(seconds)} on a first call (target: it runs)")
