"""default fits to small problems, five seeds each: held-out log density of standardised targets, and coverage."""

import warnings
from functools import partial

import numpy as np
import torch
from scipy import stats
from sklearn.datasets import load_diabetes
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, Matern, WhiteKernel

from benchmarks.harness import answer_and_time, at_least, duration
from torchlt import gp

HEADER = ("problem", "torchlt", "BoTorch", "scikit-learn, five restarts")
SEEDS, HELD_OUT = range(5), 500


def friedman(x):
    return 10 * np.sin(np.pi * x[:, 0] * x[:, 1]) + 20 * (x[:, 2] - 0.5) ** 2 + 10 * x[:, 3] + 5 * x[:, 4]


def branin(x):
    a, b = 15 * x[:, 0] - 5, 15 * x[:, 1]
    return (b - 5.1 / (4 * np.pi**2) * a**2 + 5 / np.pi * a - 6) ** 2 + 10 * (1 - 1 / (8 * np.pi)) * np.cos(a) + 10


def hartmann(x):
    from botorch.test_functions import Hartmann

    return Hartmann(6)(torch.tensor(x)).numpy()


def drawn(function, rows, dim, noise, seed, outliers=0.0):
    random = np.random.default_rng(seed)
    x = random.random((rows + HELD_OUT, dim))
    errors = noise * random.standard_normal(len(x)) * np.where(random.random(len(x)) < outliers, 10, 1)
    y = function(x) + errors
    return x[:rows], y[:rows], x[rows:], y[rows:]


def diabetes(rows, seed):
    x, y = load_diabetes(return_X_y=True)
    kept, held = np.split(np.random.default_rng(seed).permutation(len(x)), [rows])
    return x[kept], y[kept], x[held], y[held]


PROBLEMS = {
    "Friedman, 40 rows of 30 inputs": partial(drawn, friedman, 40, 30, 1.0),
    "Friedman, 100 rows of 10 inputs": partial(drawn, friedman, 100, 10, 1.0),
    "a plane, 25 rows of 15 inputs": partial(drawn, lambda x: x @ (1 / np.arange(1, 16)), 25, 15, 0.1),
    "pure noise, 30 rows of 5 inputs": partial(drawn, lambda x: 0 * x[:, 0], 30, 5, 1.0),
    "a step, 50 rows": partial(drawn, lambda x: 1.0 * (x[:, 0] > 0.5), 50, 1, 0.1),
    "a sine with 5% outliers, 80 rows": partial(drawn, lambda x: np.sin(6 * x[:, 0]), 80, 1, 0.1, outliers=0.05),
    "a sine, 10 rows": partial(drawn, lambda x: np.sin(6 * x[:, 0]), 10, 1, 0.2),
    "fast in one of 4 inputs, 80 rows": partial(drawn, lambda x: np.sin(25 * x[:, 0]) + x[:, 1], 80, 4, 0.1),
    "Branin, no noise, 30 rows": partial(drawn, branin, 30, 2, 0.0),
    "Hartmann-6, no noise, 60 rows": partial(drawn, hartmann, 60, 6, 0.0),
    "diabetes, 40 rows": partial(diabetes, 40),
    "diabetes, 200 rows": partial(diabetes, 200),
}


def ours(x, y, new, device="cpu"):
    prediction = gp.GPRegression(torch.tensor(x, device=device), y).fit(progress=False).predict(new)
    return prediction.mean.cpu().numpy(), prediction.observed_variance.sqrt().cpu().numpy()


def with_botorch(x, y, new):
    import botorch
    from gpytorch.mlls import ExactMarginalLogLikelihood

    normalize = botorch.models.transforms.Normalize(x.shape[1])
    model = botorch.models.SingleTaskGP(torch.tensor(x), torch.tensor(y)[:, None], input_transform=normalize)
    botorch.fit.fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    with torch.no_grad():
        posterior = model.posterior(torch.tensor(new), observation_noise=True)
        return posterior.mean[:, 0].numpy(), posterior.variance[:, 0].sqrt().numpy()


def with_scikit_learn(x, y, new):
    """Our kernel, on standardised data."""
    centre, scale = x.mean(0), x.std(0)
    kernel = ConstantKernel() * Matern(np.ones(x.shape[1]), nu=2.5) + WhiteKernel(0.1)
    peer = GaussianProcessRegressor(kernel, normalize_y=True, n_restarts_optimizer=5, random_state=0)
    return peer.fit((x - centre) / scale, y).predict((new - centre) / scale, return_std=True)


def judge(contender, problem, seeds=SEEDS):
    """The mean log density, and the share of targets inside their 95% intervals."""
    results = []
    for seed in seeds:
        x, y, new, truth = problem(seed)
        mean, deviation = contender(x, y, new)
        density = stats.norm.logpdf(truth, mean, deviation).mean() + np.log(truth.std())
        results.append((density, np.mean(np.abs(truth - mean) <= stats.norm.ppf(0.975) * deviation)))
    return np.mean(results, 0)


def run(device):
    warnings.simplefilter("ignore")  # the peers', about hyperparameters at their bounds
    contenders = [partial(ours, device=device), with_botorch, with_scikit_learn]
    table, seconds = [], np.zeros(len(contenders))
    for name, problem in PROBLEMS.items():
        scores, times = zip(*(answer_and_time(partial(judge, c, problem), device) for c in contenders), strict=True)
        table.append(scores)
        seconds += times
        print(f"| {name} | {' | '.join(f'{density:.2f}, {covered:.0%}' for density, covered in scores)} |", flush=True)
    densities, coverages = np.moveaxis(table, -1, 0)
    summary = [f"{mean:.2f}, {least:.0%}" for mean, least in zip(densities.mean(0), coverages.min(0), strict=True)]
    print(f"| mean density, least coverage | {' | '.join(summary)} |")
    print(f"| time for all | {' | '.join(map(duration, seconds))} |")
    at_least("lead in mean log density", densities[:, 0].mean() - densities[:, 1:].max(1).mean(), 0, " nats")
    at_least("least coverage", 100 * coverages[:, 0].min(), 85, "%")
