"""The drop-in's value and gradient beside gpytorch's exact ones, and low-rank regression on many rows; float64."""

from functools import partial

import gpytorch
import torch
from gpytorch import kernels

from benchmarks.gp_regression import Peer, make_data, matern
from benchmarks.harness import answer_and_time, at_least, at_most, compare, measure, report
from torchlt import gp

MANY_ROWS = 500_000


def inducing_points(x, count=20):
    return kernels.InducingPointKernel(matern(), x[:count].clone(), gpytorch.likelihoods.GaussianLikelihood())


KERNELS = {
    "Matérn": lambda x: matern(),
    "piecewise polynomial": lambda x: kernels.PiecewisePolynomialKernel(),
    "20 inducing points": inducing_points,
    "linear": lambda x: kernels.LinearKernel(),
    "20 random features": lambda x: kernels.RFFKernel(10, num_dims=8),
}


def step(model, kind):
    with gpytorch.settings.max_cholesky_size(10**9), gpytorch.settings.fast_computations(log_prob=True):
        value = kind(model.likelihood, model)(model(*model.train_inputs), model.train_targets)
        return [value.detach(), *torch.autograd.grad(value, list(model.parameters()))]


def time_drop_in(name, n, device):
    x, y = make_data(n, device)
    model = Peer(x, y, KERNELS[name](x))
    peer = "gpytorch, Cholesky forced"
    times = compare(
        f"{name}, n = {n:,}",
        device,
        partial(step, model, gp.ExactMarginalLogLikelihood),
        {peer: partial(step, model, gpytorch.mlls.ExactMarginalLogLikelihood)},
        partial(torch.testing.assert_close, rtol=1e-5, atol=1e-5),
        rounds=3,
    )
    return times[peer] / times["ours"]


def time_many_rows(name, x, y, kernel, device):
    model = gp.GPRegression(x, y, kernel=kernel)
    (_, megabytes), seconds = answer_and_time(partial(measure, lambda: model.log_evidence().backward(), device), device)
    report(f"GPRegression's evidence and gradient, {name}, n = {len(x):,}", seconds, memory=f"{megabytes:.0f}")
    return megabytes


def run(device):
    speed_ups = [time_drop_in(name, n, device) for name in KERNELS for n in (10, 200, 3000)]
    x, y = make_data(MANY_ROWS, device)
    low_rank = {
        "200 random features": kernels.ScaleKernel(kernels.RFFKernel(100)),
        "200 inducing points": inducing_points(x, 200),
    }
    peaks = [time_many_rows(name, x, y, kernel, device) for name, kernel in low_rank.items()]
    at_least("the drop-in at its worst", min(speed_ups), 0.67, "× gpytorch")
    if device.type == "cpu":  # a card takes larger blocks
        at_most(f"memory for {MANY_ROWS:,} rows", max(peaks), MANY_ROWS * 200 * 8 / 1e6, " MB")
