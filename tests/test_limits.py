"""Work past a limit is refused before it starts, in words that name the limit."""

import psutil
import pytest
import torch

from torchlt import gp, hypotheses, learners, losses, problems, risk, shattering
from torchlt._core import memory

LINE, MSE, CPU = problems.LinearGaussian([1.0], 1.0), losses.MSELoss(), torch.device("cpu")


def descent(**settings):
    return learners.GradientDescent(lambda: torch.nn.Linear(1, 1), MSE, **settings)


def classifier():
    return gp.GPClassification(torch.randn(9, 1), torch.arange(9) % 3)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (
            lambda: risk.bias_variance(learners.LeastSquares(), LINE, MSE, size=5, trials=3, draws=10**12),
            MemoryError,
            "draws=.* GiB",
        ),
        (lambda: descent(steps=10**10), ValueError, "stops at 1,000,000,000"),
        (lambda: descent(epochs=10**10), ValueError, "stops at"),
        (lambda: descent(epochs=10**9, batch_size=1).fit(*LINE.draw(1, 9, CPU)[:2]), ValueError, "stops at"),
        (lambda: shattering.growth_function(hypotheses.Intervals(), 10**12), MemoryError, "witness .* GiB"),
        (lambda: shattering.growth_function(hypotheses.Sine(), 10**12), MemoryError, "witness .* GiB"),
        (lambda: shattering.shattered_set(hypotheses.Sine(), 10**7), MemoryError, "witness .* GiB"),
        (lambda: shattering.count(hypotheses.Halfspaces(40), torch.randn(45, 40)), OverflowError, "counting stops at"),
        (lambda: shattering.count(hypotheses.Halfspaces(30), torch.randn(35, 30)), OverflowError, "counting stops at"),
        (lambda: classifier().predict(torch.zeros(1, 1), draws=10**12), MemoryError, "draws=.* GiB"),
    ],
)
def test_hopeless_work_is_refused(call, error, words):
    with pytest.raises(error, match=words):
        call()


@pytest.mark.parametrize(("dim", "n"), [(40, 36), (20, 40), (40, 200)])
def test_boxes_in_many_dimensions_are_refused_whatever_the_points(dim, n):
    for _ in range(5):
        points = torch.randn(n, dim)
        points[0] = 0  # a shattered set would have an answer
        with pytest.raises(OverflowError, match="counting stops at"):
            shattering.count(hypotheses.Boxes(dim), points)


def test_many_dimensions_with_few_labelings_are_counted():
    plane = torch.randint(-99, 99, (40, 2))
    embedded = plane @ torch.randint(-9, 9, (2, 50))
    assert shattering.count(hypotheses.Halfspaces(50), embedded) == shattering.count(hypotheses.Halfspaces(2), plane)


@pytest.mark.skipif(not hasattr(psutil, "RLIMIT_AS"), reason="needs Linux's limits")
def test_a_gp_respects_ulimit():
    process, x = psutil.Process(), torch.randn(12_000, 1)
    before = process.rlimit(psutil.RLIMIT_AS)
    process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + 2**30, before[1]))
    try:
        with pytest.raises(MemoryError, match="ulimit -v leaves"):
            gp.GPRegression(x, x[:, 0]).predict(x[:1])
    finally:
        process.rlimit(psutil.RLIMIT_AS, before)


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/", {"memory.max": 2**28}),
        ("0::/job/step", {"job/memory.max": 2**28, "job/step/memory.max": "max"}),
        ("5:cpu:/a\n4:memory:/docker/a", {"memory/memory.limit_in_bytes": 2**28}),
    ],
)
def test_a_containers_limit_counts(groups, files, tmp_path, monkeypatch):
    for name, content in (files | {"own": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(memory, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    memory.require_memory(2**28, CPU, "this")
    with pytest.raises(MemoryError, match="container or job"):
        memory.require_memory(2**28 + 1, CPU, "this")
