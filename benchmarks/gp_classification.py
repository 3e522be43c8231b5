"""the Laplace approximation in float64, Matérn-5/2 with 8 lengthscales."""

import warnings
from functools import partial

import torch
from sklearn.gaussian_process import GaussianProcessClassifier
from sklearn.gaussian_process.kernels import ConstantKernel, Matern

from benchmarks.gp_regression import START, make_data, matern, same_evidence, time_memory, with_gradient
from benchmarks.harness import Once, at_least, compare, product_floor, report, time_once
from torchlt import gp

laplace = partial(gp.GPClassification, inference="laplace")


def labelled(n, device):
    x, y = make_data(n, device)
    noise = torch.randn(n, generator=torch.Generator().manual_seed(1)).to(y)
    return x, y + 0.3 * noise > y.median()


def scikit_learn(x, y, **options):
    kernel = ConstantKernel(START) * Matern([START] * 8, nu=2.5)
    return GaussianProcessClassifier(kernel, **options).fit(x.cpu().numpy(), y.cpu().numpy())


@torch.no_grad()
def plain_newton(x, y):
    """Rasmussen and Williams's algorithm 3.1, and the inverse that a gradient would need, but no gradient."""
    prior, f, last = matern().to(x)(x).to_dense(), torch.zeros_like(x[:, 0]), -torch.inf
    while True:
        root = (f.sigmoid() * (-f).sigmoid()).sqrt()
        lower = torch.linalg.cholesky(torch.eye(len(x)).to(x) + root[:, None] * prior * root)
        b = root.square() * f + y.double() - f.sigmoid()
        a = b - root * torch.cholesky_solve((root * (prior @ b))[:, None], lower)[:, 0]
        f = prior @ a
        value = torch.nn.functional.logsigmoid(f * (2 * y - 1)).sum() - a @ f / 2 - lower.diagonal().log().sum()
        if abs(value - last) < 1e-6:
            return value.item(), torch.cholesky_inverse(lower).shape
        last = value


def our_step(x, y):
    model = laplace(x, y, kernel=matern())
    return lambda: with_gradient(model.log_evidence(), model)


def time_evidence(n, device, peer_once=False):
    x, y = labelled(n, device)
    fitted = scikit_learn(x, y, optimizer=None)
    theirs = partial(fitted.log_marginal_likelihood, fitted.kernel_.theta, eval_gradient=True)
    peers = {
        "scikit-learn": Once(theirs) if peer_once else theirs,
        "plain torch Newton, no gradient": partial(plain_newton, x, y),
    }
    floor = product_floor(n**3, device)
    return compare(f"evidence and gradient, n = {n:,}", device, our_step(x, y), peers, same_evidence, floor, rounds=3)


def run(device):
    warnings.simplefilter("ignore")  # scikit-learn's, about hyperparameters at their bounds
    on_card = device.type == "cuda"
    for n in (300, 4000 if on_card else 2000):
        time_evidence(n, device)
    for n in (16_384, 50_000) if on_card else (4000,):
        time_memory(laplace(*labelled(n, device), kernel=matern()), device)

    (x, y), optima = labelled(2000 if on_card else 1000, device), []
    ours = time_once(lambda: optima.append(laplace(x, y, kernel=matern()).fit(progress=False).report), device)
    theirs = time_once(lambda: optima.append(scikit_learn(x, y).log_marginal_likelihood_value_), device)
    lead = optima[0].log_evidence.item() - optima[1]
    assert lead > -0.5
    report(
        f"whole fit, n = {len(x):,}: {optima[0].evaluations} full evaluations, {lead:+.2f} nats",
        ours,
        "scikit-learn",
        theirs,
    )


def evidence_target(device, small):
    n = 200 if small else 4000
    # Ours first and alone, which leaves a figure if scikit-learn runs out of time.
    step = our_step(*labelled(n, device))
    step()
    report(f"evidence and gradient, n = {n:,}", time_once(step, device))
    times = time_evidence(n, device, peer_once=True)
    at_least(f"Laplace evidence and gradient, n = {n:,}", times["scikit-learn"] / times["ours"], 500, "× scikit-learn")
