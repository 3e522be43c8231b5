"""A checkpoint whose code or captured values have changed since it was written."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.long_runs import jobs
from tests.long_runs.test_ranks import assert_same
from tests.long_runs.test_storage import contents
from torchlt import learners, likelihoods, problems, risk

WIDE = problems.LinearGaussian(torch.ones(20), 1.0)


def squared(p, y):
    return (p - y) ** 2


def capped(p, y, limit):
    return squared(p, y).clamp(max=float(limit))


def in_a_global(limit):
    return eval("lambda p, y: capped(p, y, LIMIT)", {"capped": capped, "LIMIT": limit})


def in_a_class(limit):
    class Capped:
        LIMIT = limit

        def __call__(self, p, y):
            return capped(p, y, self.LIMIT)

    return Capped()


def held(value, read):
    return lambda p, y: capped(p, y, read(value))


@pytest.mark.parametrize(
    "make_loss",
    [
        lambda limit: eval(f"lambda p, y: ((p - y) ** 2).clamp(max={limit})"),
        lambda limit: lambda p, y: capped(p, y, limit),
        lambda limit: lambda p, y, limit=limit: capped(p, y, limit),
        lambda limit: partial(capped, limit=limit),
        lambda limit: held({"limit": limit}, lambda settings: settings["limit"]),
        lambda limit: held(SimpleNamespace(limit=limit), lambda settings: settings.limit),
        lambda limit: held(torch.tensor(limit), float),
        lambda limit: held(np.array(limit), float),
        in_a_global,
        in_a_class,
    ],
)
def test_a_loss_that_changes_in_few_trials_is_refused(make_loss, tmp_path):
    """Least squares has huge errors only where the size is the number of inputs, which no spot check reaches."""
    run = partial(risk.risk_gap, learners.LeastSquares(), WIDE, sizes=[5, 20, 60], trials=50, draws=200)
    run(make_loss(1e30), checkpoint=tmp_path)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=r"another experiment.*loss.* has changed"):
        run(make_loss(1000.0), checkpoint=tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("changed", ["learner", "problem"])
def test_a_function_that_changes_at_one_size_is_refused(changed, tmp_path):
    def run(learner=0, problem=0):
        fit = learners.Function(lambda x, y: lambda new: (y.mean() + learner * (len(x) == 7)).expand(len(new)))
        inputs = torch.distributions.Normal(0.0, 1.0)
        line = problems.Synthetic(inputs, lambda x: x + problem * (len(x) % 7 == 0), likelihoods.Gaussian())
        risk.risk_gap(fit, line, jobs.MSE, sizes=[3, 7, 9], trials=3, draws=10, checkpoint=tmp_path)

    run()
    with pytest.raises(ValueError, match=f"{changed}.* has changed"):
        run(**{changed: 1})


def test_counters_and_logs_cost_no_more_than_the_spot_check(tmp_path):
    count, log = 0, ["earlier"]

    def fit(x, y):
        nonlocal count
        count += 1
        log.insert(0, count)
        return lambda new: y.mean().expand(len(new))

    run = partial(risk.risk_gap, learners.Function(fit), jobs.LINEAR, jobs.MSE, draws=10, checkpoint=tmp_path)
    run(sizes=[3], trials=30)
    before = count
    run(sizes=[2, 3], trials=31)
    assert count - before == 1 + 30 // 6 + 31 + 1


def test_a_harmless_change_is_checked_once_and_resumes(tmp_path, caplog):
    run = partial(risk.risk_gap, learners.LeastSquares(), WIDE, sizes=[5, 20, 60], trials=50, draws=200)
    expected = run(squared, checkpoint=tmp_path)
    for _ in range(2):
        assert_same(run(partial(capped, limit=1e30), checkpoint=tmp_path), expected)
        assert caplog.text.count("run again and compared") == 1


SCRIPT = """
import logging, sys, torch
from sklearn.linear_model import Ridge
from torchlt import learners, likelihoods, problems, risk
_, folder, sizes = sys.argv
names, log = {"a", "b", "c"}, logging.getLogger("user")
def loss(p, y):
    log.debug("%s", "a" in {"x", "y", "z"} or names)
    return (p - y) ** 2
problem = problems.Synthetic(torch.distributions.Normal(0.0, 1.0), torch.sin, likelihoods.Gaussian())
descent = learners.GradientDescent(lambda: torch.nn.Linear(1, 1), loss, steps=2)
for name, learner in {"descent": descent, "ridge": learners.Sklearn(Ridge())}.items():
    risk.risk_gap(learner, problem, loss, sizes=eval(sizes), trials=2, draws=9, checkpoint=f"{folder}/{name}")
"""


def test_another_process_sees_no_change(tmp_path):
    identities = []
    for number, sizes in enumerate(["[3, 4]", "[2, 3, 4, 9]"]):
        command = [sys.executable, "-c", "\n" * number + SCRIPT, tmp_path, sizes]
        environment = os.environ | {"PYTHONHASHSEED": str(number)}
        subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, check=True)
        identities.append({path: path.read_bytes() for path in tmp_path.glob("*/experiment.npz")})
    assert len(identities[0]) == 2 and identities[0] == identities[1]
