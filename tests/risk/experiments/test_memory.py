"""Small results that outlive large temporaries must not fragment the heap. Each case needs a fresh process."""

import subprocess
import sys

import pytest
import torch

from torchlt import gp, problems

SCRIPT = """
import resource, torch
from torchlt import gp, learners, losses, problems, risk
x = torch.randn(10**6, 3)
{setup}
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
{work}
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) // 1024)
"""
CASES = {
    "holdout": (
        "problem = problems.Holdout(x, torch.randn(10**6))",
        "risk.risk_gap(learners.LeastSquares(), problem, losses.MSELoss(), sizes=[20], trials=100, device='cpu')",
    ),
    "gp": ("model = gp.GPRegression(x[:200], x[:200, 0].sin())", "model.predict(x)"),
}


@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss is in KiB on Linux")
@pytest.mark.parametrize("case", CASES)
def test_a_million_rows_add_little_memory(case):
    setup, work = CASES[case]
    script = SCRIPT.format(setup=setup, work=work)
    added_megabytes = int(subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout)
    assert added_megabytes < 250


def test_a_holdout_draws_the_rows_with_the_largest_keys():
    problem = problems.Holdout(torch.arange(50.0), torch.arange(50.0))
    torch.manual_seed(0)
    expected = torch.rand(4, 50, dtype=torch.float64).topk(7).indices
    torch.manual_seed(0)
    assert problem.draw_rows(4, 7, torch.device("cpu")).equal(expected)


def test_a_prediction_in_chunks_has_the_values_and_slopes_of_a_whole_one(monkeypatch):
    model = gp.GPRegression(torch.randn(20, 2), torch.randn(20))
    new = torch.randn(600, 2, dtype=torch.float64, requires_grad=True)
    weights = torch.randn(600)

    def predict():
        prediction = model.predict(new)
        total = ((prediction.mean + prediction.variance) * weights).sum()
        return prediction.mean, prediction.variance, torch.autograd.grad(total, new)

    whole = predict()
    monkeypatch.setattr("torchlt._core.memory.working_bytes", lambda device: 2**16)
    torch.testing.assert_close(predict(), whole)
