"""fit with `neighbours=` and predict 5,000 held-out rows; Matérn-3/2 with a lengthscale for each input."""

import importlib.util
import time
from functools import partial

import gpytorch
import numpy as np
import torch
from gpytorch import kernels

from benchmarks import many_rows_data as sets
from benchmarks.harness import answer_and_time, at_least, at_most, duration, measure, report, verdict
from torchlt import gp, likelihoods

LIKELIHOODS = {"gaussian": None, "poisson": likelihoods.Poisson(), "bernoulli_probit": likelihoods.Bernoulli("probit")}
REGRESSION = {"terrain": sets.terrain, "diamonds": sets.diamonds, "flights": sets.flights}
OTHERS = {"two classes": sets.two_classes, "counts": sets.counts}
SUBSET_ROWS, INDUCING_POINTS, MINIBATCH = 4000, 256, 1024


def matern(dim):
    return kernels.ScaleKernel(kernels.MaternKernel(1.5, ard_num_dims=dim))


def ours(data, device, neighbours=None, rows=None):
    """The mean held-out log density."""
    kind = gp.GPClassification if data.kind == "bernoulli_probit" else gp.GPRegression
    x = torch.tensor(data.x[:rows], device=device)
    model = kind(x, data.y[:rows], kernel=matern(x.shape[1]), likelihood=LIKELIHOODS[data.kind], neighbours=neighbours)
    return model.fit(progress=False).predict(data.new, progress=False).log_prob(data.truth).mean().item()


def with_neighbours(data, device):
    """A label or a count says less than a real value, and so needs more neighbours."""
    return ours(data, device, 64 if data.kind == "gaussian" else 128)


def with_gpboost(data):
    """Its defaults: 20 neighbours, 40 for predictions, and iterative methods for other likelihoods."""
    import gpboost

    model = gpboost.GPModel(
        gp_coords=data.x, cov_function="matern_ard", cov_fct_shape=1.5, gp_approx="vecchia", likelihood=data.kind
    )
    model.fit(y=data.y, X=np.ones((len(data.x), 1)))
    is_gaussian = data.kind == "gaussian"
    at = {"gp_coords_pred": data.new, "X_pred": np.ones((len(data.new), 1))}
    found = model.predict(**at, predict_var=True, predict_response=is_gaussian)
    mean, variance = torch.tensor(found["mu"]), torch.tensor(found["var"])
    if is_gaussian:
        return gp.Prediction(mean, variance, 0 * variance).log_prob(data.truth).mean().item()
    return gp.LikelihoodPrediction(mean, variance, None, LIKELIHOODS[data.kind]).log_prob(data.truth).mean().item()


class Sparse(gpytorch.models.ApproximateGP):
    def __init__(self, inducing):
        values = gpytorch.variational.NaturalVariationalDistribution(len(inducing))
        super().__init__(gpytorch.variational.VariationalStrategy(self, inducing, values))
        self.kernel, self.mean = matern(inducing.shape[1]), gpytorch.means.ConstantMean()
        self.kernel.base_kernel.lengthscale = inducing.shape[1] ** 0.5

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))


def with_inducing_points(data, device, seconds):
    """gpytorch's stochastic variational GP in float32, with natural gradients, trained for so many seconds."""
    x, y, new, truth = (torch.tensor(values, dtype=torch.float32, device=device) for values in data[:4])
    model, noise = Sparse(x[:INDUCING_POINTS].clone()).to(device), gpytorch.likelihoods.GaussianLikelihood().to(device)
    bound = gpytorch.mlls.VariationalELBO(noise, model, len(x))
    natural = gpytorch.optim.NGD(model.variational_parameters(), len(x), lr=0.1)
    adam = torch.optim.Adam([*model.hyperparameters(), *noise.parameters()], lr=0.05)
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        rows = torch.randint(len(x), (MINIBATCH,), device=device)
        bound.zero_grad()
        (-bound(model(x[rows]), y[rows])).backward()
        natural.step()
        adam.step()
    with torch.no_grad():
        return noise.eval().log_marginal(truth, model.eval()(new)).mean().item()


def beside_gpboost(name, data, device, target):
    density, seconds = answer_and_time(partial(with_neighbours, data, device), device)
    label = f"{name}, {len(data.x):,} × {data.x.shape[1]}: log density {density:.3f}"
    if not importlib.util.find_spec("gpboost"):
        report(label, seconds)
        verdict(None, f"{label} in {duration(seconds)} (target: {target}× GPBoost)")
        return
    theirs, their_seconds = answer_and_time(partial(with_gpboost, data), device)
    report(label, seconds, f"GPBoost: {theirs:.3f}", their_seconds)
    at_least(name, their_seconds / seconds if density > theirs - 0.005 else 0, target, "× GPBoost, at its density")


def scaling(device):
    times = []
    for rows in (100_000, 1_000_000):
        work = partial(with_neighbours, sets.simulated(rows), device)
        (density, peak), seconds = answer_and_time(partial(measure, work, device), device)
        report(f"simulated, {rows:,} × 2: log density {density:.3f}", seconds, memory=f"{peak:.0f}")
        times.append(seconds)
    at_most("ten times the rows", times[1] / times[0], 12, "× the time")
    at_most("memory", peak, 2000, " MB")


def many_inputs(dim, device):
    data = sets.simulated(50_000, dim)
    density, seconds = answer_and_time(partial(with_neighbours, data, device), device)
    label = f"simulated, 50,000 × {dim}: log density {density:.3f}"
    theirs, their_seconds = answer_and_time(partial(ours, data, device, rows=SUBSET_ROWS), device)
    report(label, seconds, f"exact on {SUBSET_ROWS:,} rows: {theirs:.3f}", their_seconds)
    sparse = with_inducing_points(data, device, seconds)
    report(label, seconds, f"gpytorch, {INDUCING_POINTS} inducing points: {sparse:.3f}", seconds)


def run(device):
    scaling(device)
    for dim in (20, 50):
        many_inputs(dim, device)
    gain = 10 if device.type == "cuda" else 1
    for name, make in REGRESSION.items():
        beside_gpboost(name, make(), device, 20 * gain)
    for name, make in OTHERS.items():
        beside_gpboost(name, make(), device, 10 * gain)


def card_target(device, small):
    """GPBoost would take hours, so this gives our side alone, on data that needs no further package."""
    for name, make in {"terrain": sets.terrain, **OTHERS}.items():
        data = make(600 if small else 100_000)
        data = data._replace(new=data.new[:100], truth=data.truth[:100]) if small else data
        density, seconds = answer_and_time(partial(with_neighbours, data, device), device)
        target = 200 if data.kind == "gaussian" else 100
        verdict(None, f"{name}, {len(data.x):,} rows: {duration(seconds)} at {density:.3f} (target: {target}× GPBoost)")
    if not small:
        scaling(device)
