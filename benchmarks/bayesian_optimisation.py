"""LogEI on Hartmann-6 from 14 Sobol points to 50 evaluations, with each default model fitted at every step."""

import bisect
import importlib.util
import statistics
import time
import warnings
from typing import NamedTuple

import torch

from benchmarks.harness import at_most, duration, verdict
from torchlt import gp

HEADER = ("seed", "regret", "BoTorch's", "time", "BoTorch's", "regret at equal time", "BoTorch's")
DIM = 6
FIRST_POINTS = 14
EVALUATIONS = 50
SEEDS = 7
SEARCH = {"q": 1, "num_restarts": 10, "raw_samples": 512}


class History(NamedTuple):
    """The seconds spent so far and the regret of the best point, at the start and after each step."""

    seconds: list[float]
    regrets: list[float]

    def regret_at(self, seconds):
        return self.regrets[bisect.bisect_right(self.seconds, seconds) - 1]


def our_model(x, y):
    from torchlt.botorch import GPModel

    return GPModel(gp.GPRegression(x, y).fit(progress=False))


def their_model(x, y):
    from botorch.fit import fit_gpytorch_mll
    from botorch.models import SingleTaskGP
    from botorch.models.transforms import Normalize, Standardize
    from gpytorch.mlls import ExactMarginalLogLikelihood

    model = SingleTaskGP(x, y[:, None], input_transform=Normalize(DIM), outcome_transform=Standardize(1))
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    return model


def optimise(make_model, seed, evaluations, device):
    from botorch.acquisition import LogExpectedImprovement
    from botorch.optim import optimize_acqf
    from botorch.test_functions import Hartmann

    function = Hartmann(DIM, negate=True).to(device)
    x = torch.quasirandom.SobolEngine(DIM, scramble=True, seed=seed).draw(FIRST_POINTS, dtype=torch.float64).to(device)
    y = function(x)
    torch.manual_seed(seed)
    history = History([0.0], [function.optimal_value - y.max().item()])
    start = time.perf_counter()
    while len(x) < evaluations:
        improvement = LogExpectedImprovement(make_model(x, y), best_f=y.max())
        candidate, _ = optimize_acqf(improvement, function.bounds, **SEARCH)
        x = torch.cat([x, candidate])
        y = torch.cat([y, function(candidate)])
        history.regrets.append(function.optimal_value - y.max().item())  # this waits for a card
        history.seconds.append(time.perf_counter() - start)
    return history


def print_row(label, figures):
    regrets = [f"{regret:.3f}" for regret in (*figures[:2], *figures[4:])]
    cells = [label, *regrets[:2], *map(duration, figures[2:4]), *regrets[2:]]
    print(f"| {' | '.join(cells)} |", flush=True)


def run(device, seeds=SEEDS, evaluations=EVALUATIONS):
    if not importlib.util.find_spec("botorch"):
        verdict(None, "Hartmann-6 needs BoTorch")
        return
    rows = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # BoTorch reports each line search that stalls
        for make_model in (our_model, their_model):
            optimise(make_model, 0, FIRST_POINTS + 1, device)  # the first call imports, and may compile
        for seed in range(seeds):
            both = [optimise(make_model, seed, evaluations, device) for make_model in (our_model, their_model)]
            times = [history.seconds[-1] for history in both]
            regrets = [history.regrets[-1] for history in both]
            rows.append([*regrets, *times, *(history.regret_at(min(times)) for history in both)])
            print_row(str(seed), rows[-1])
    columns = list(zip(*rows, strict=True))
    means = [statistics.mean(column) for column in columns]
    print_row("median", [statistics.median(column) for column in columns])
    print_row("mean", means)
    at_most("Hartmann-6, mean regret at equal time", means[4] / means[5], 1, "× BoTorch's")
