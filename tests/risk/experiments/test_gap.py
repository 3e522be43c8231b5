import random
from functools import partial

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from torch import distributions, nn
from torch.testing import assert_close

from torchlt import learners, likelihoods, losses, plot, problems, risk
from torchlt.__main__ import main

MSE = losses.MSELoss()
LINEAR = problems.LinearGaussian(torch.ones(10), noise_std=2.0)
OLS = learners.LeastSquares(intercept=False)
DROPOUT = learners.GradientDescent(
    lambda: nn.Sequential(nn.Linear(10, 4), nn.Dropout(), nn.Linear(4, 1)), MSE, steps=12, batch_size=4
)


def assert_near(estimate, expected):
    assert ((estimate.value.cpu() - expected).abs() < 4 * estimate.stderr.cpu()).all()
    assert (estimate.stderr.cpu() < 0.03 * expected).all()


def test_least_squares_follows_theory(device):
    result, n = (
        risk.risk_gap(OLS, LINEAR, MSE, sizes=[20, 30, 100], trials=2000, device=device),
        torch.tensor([20, 30, 100]),
    )
    assert result.gap.shape == (3, 2000) and result.gap.device.type == device.type
    assert_near(result.mean("empirical"), 4 * (1 - 10 / n))
    assert_near(result.mean("true"), 4 * (1 + 10 / (n - 11)))


def test_double_descent(device):
    result = risk.risk_gap(OLS, LINEAR, MSE, sizes=[4, 10, 40], trials=3000, device=device)
    assert result.empirical[0].max() < 1e-20 and result.median("true").argmax() == 1
    # The minimum-norm fit misses a share 1 − n/p of the signal and adds σ²n/(p − n − 1) of variance.
    mean = result.mean("true")
    assert abs(mean.value[0] - (10 * 0.6 + 4 * 4 / 5 + 4)) < 4 * mean.stderr[0]


def test_standard_error_includes_shared_test_draws():
    fixed = learners.LeastSquares(ridge=1e12, intercept=False, features=lambda x: x)
    means = [risk.risk_gap(fixed, LINEAR, MSE, sizes=[3], trials=40, draws=200, seed=s).mean("true") for s in range(40)]
    assert 0.7 < torch.cat([(mean.value - 14) / mean.stderr for mean in means]).std() < 1.4


def memorise(x, y):
    return lambda new: (new == x.T).any(1).double()


def test_holdout_judges_exactly_the_unseen_rows(device, monkeypatch):
    monkeypatch.setattr("torchlt.problems._base._MOST_ROWS", 7)
    problem, seen = problems.Holdout(torch.arange(30.0), torch.zeros(30)), lambda prediction, target: prediction
    result = risk.risk_gap(learners.Function(memorise), problem, seen, sizes=[1, 29], trials=5, device=device)
    assert (result.empirical == 1).all() and (result.true == 0).all()
    assert "conditional on the data set" in repr(result) and result.mean().conditional


def test_population_draws_with_replacement(device):
    problem, seen = problems.Population(torch.arange(30.0), torch.zeros(30)), lambda prediction, target: prediction
    result = risk.risk_gap(learners.Function(memorise), problem, seen, sizes=[30], trials=200, device=device)
    assert_near(result.mean("true"), 1 - (29 / 30) ** 30)


@pytest.mark.parametrize("kind", [problems.Holdout, problems.Population])
def test_row_order_dtype_and_columns_change_nothing(kind):
    x = torch.randint(9, (60, 10))
    y, run = x.sum(1) % 3, partial(risk.risk_gap, DROPOUT, loss=MSE, sizes=[10], trials=3)
    order = y.argsort()
    assert run(kind(x, y)).true.equal(run(kind(x[order].numpy().astype(float), y[order, None].tolist())).true)


@pytest.mark.parametrize("optimizer", [torch.optim.Adam, torch.optim.Adafactor])
def test_a_model_that_changes_its_input_corrupts_nothing(optimizer):
    def true(inplace):
        make = lambda: nn.Sequential(nn.LeakyReLU(0.5, inplace), nn.Linear(2, 1))  # noqa: E731
        learner = learners.GradientDescent(make, MSE, steps=3, optimizer=optimizer)
        return risk.risk_gap(learner, problem, MSE, sizes=[5], trials=1).true

    problem = problems.Population(torch.randn(20, 2), torch.randn(20))
    rows = problem.x.clone()
    assert true(True).isfinite() and problem.x.equal(rows)
    if optimizer is torch.optim.Adafactor:  # both run trial by trial, and so draw the same samples
        assert_close(true(True), true(False))


def draws_from_every_generator(x, y):
    offset = random.random() + np.random.rand() + torch.rand(()).item()
    return lambda new: new[:, 0] + offset


@pytest.mark.parametrize("learner", [OLS, DROPOUT, learners.Function(draws_from_every_generator)])
def test_a_seed_fixes_each_trial_and_leaves_global_state_alone(learner, device):
    def states():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    run, before = partial(risk.risk_gap, learner, LINEAR, MSE, device=device, draws=50), states()
    few, more = run(sizes=[12], trials=3), run(sizes=[5, 12], trials=7)
    assert states() == before
    assert few.true[0].equal(more.true[1, :3]) and len(more.true.unique()) == 14
    for seed in (1, 2**32):
        assert not run(sizes=[12], trials=3, seed=seed).true.equal(few.true)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_trains_whatever_the_callers_grad_mode(mode):
    run = partial(risk.risk_gap, DROPOUT, LINEAR, MSE, sizes=[8], trials=2, draws=50)
    with mode():
        quiet = run()
    assert quiet.true.equal(run().true)


@pytest.mark.parametrize("steps", [10, 200])
def test_divergence_shows_even_under_a_bounded_loss(steps, device):
    learner = learners.GradientDescent(lambda: nn.Linear(1, 1), MSE, steps=steps, optimizer=torch.optim.SGD, lr=5.0)
    problem = problems.Synthetic(distributions.Normal(0.0, 1.0), lambda x: x, likelihoods.Bernoulli())
    result = risk.risk_gap(learner, problem, losses.ZeroOneLoss(0.5), sizes=[20], trials=4, device=device, draws=50)
    assert result.diverged.all() and result.mean().value.isnan() and "diverged" in repr(result)


def test_summaries():
    true = torch.tensor([[1.0, 2.0, 4.0, 9.0], [1.0, torch.nan, 3.0, 5.0]], dtype=torch.float64)
    result = risk.RiskGap((10, 20), torch.zeros_like(true), true, torch.zeros(2), False)
    assert_close(result.quantile([0.1, 0.5])[:, 0].numpy(), np.quantile(true[0], [0.1, 0.5]))
    assert result.median().tolist() == [3, 4] and result.quantile(0.9)[1] == torch.inf
    assert result.mean().value[1].isnan() and result.mean(skip_diverged=True).value.tolist() == [4, 3]
    frame = result.to_frame()
    assert frame.query("diverged")[["size", "trial"]].to_numpy().tolist() == [[20, 1]] and len(frame) == 8

    figure = Figure()
    ax = plot.risk_gap(result, ax=figure.subplots(), title=r"$\cost_$")
    figure.draw_without_rendering()
    assert ax.lines[0].get_ydata().tolist() == [3, 4] and ax.texts[0].get_text() == "1 diverged"


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"sizes": []}, ValueError, "sizes"),
        ({"sizes": [2.5]}, ValueError, "whole number"),
        ({"trials": 0}, ValueError, "trials"),
        ({"device": "tpu"}, ValueError, "device"),
        ({"sizes": [10**13]}, MemoryError, "GiB"),
        ({"learner": lambda x, y: None}, TypeError, "learners.Function"),
        ({"problem": problems.Holdout([1, 2, 3], [1, 2, 3])}, ValueError, "3 rows"),
        (
            {"learner": learners.GradientDescent(lambda: nn.Linear(10, 1), nn.BCEWithLogitsLoss(), steps=1)},
            ValueError,
            r"\[0, 1\]",
        ),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        risk.risk_gap(**{"learner": OLS, "problem": LINEAR, "loss": MSE, "sizes": [3], "trials": 2} | changes)


def test_main_job(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("torchlt.__main__.SIZES", (16, 256))
    main(["--trials", "5", "--out", str(tmp_path / "new" / "gap.png")])
    gaps = [float(line.split()[7]) for line in capsys.readouterr().out.splitlines()[2:4]]
    assert gaps[0] > 2 * gaps[1] > 0 and (tmp_path / "new" / "gap.png").read_bytes().startswith(b"\x89PNG")
    for bad in (["--trials", "0"], ["--device", "gpu"], ["--out", "figure.txt"]):
        with pytest.raises(SystemExit):
            main(bad)
