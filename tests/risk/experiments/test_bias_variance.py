import itertools
import math
import random

import numpy as np
import pytest
import torch
from torch import distributions as D

from torchlt import hypotheses as H
from torchlt import learners, likelihoods, losses, plot, problems, risk

LINEAR, PLAIN = problems.LinearGaussian(torch.ones(10), 1.0), learners.LeastSquares(intercept=False)


def near(estimate, expected):
    return ((estimate.value - expected).abs() <= 4 * estimate.stderr + 1e-9).all()


def in_turn(*outputs):
    """A learner whose trials give these constant outputs, one after another."""
    stream = itertools.cycle(outputs)

    def fit(x, y):
        output = torch.tensor(next(stream))
        return lambda new: output.expand(len(new), *output.shape)

    return learners.Function(fit)


def test_least_squares_has_no_bias(device):
    result = risk.bias_variance(PLAIN, LINEAR, losses.MSELoss(), size=30, trials=2000, draws=2000, device=device)
    assert near(result.bias_term, 0) and near(result.variance_term, 10 / 19) and near(result.noise_term, 1)
    assert near(result.risk, 29 / 19) and result.risk.stderr < 0.02


def test_few_trials_are_corrected_for_and_errors_are_calibrated():
    problem = problems.Synthetic(D.Uniform(0.0, 1.0), lambda x: 2 * x, likelihoods.Laplace(0.5))
    constant = learners.LeastSquares(features=lambda x: 0 * x)
    runs = [
        risk.bias_variance(constant, problem, losses.MSELoss(), size=2, trials=12, draws=50, seed=s) for s in range(150)
    ]
    for name, expected in (("bias_term", 1 / 3), ("variance_term", 5 / 12), ("risk", 5 / 4)):
        values, errors = torch.tensor([(float(getattr(r, name)), getattr(r, name).stderr) for r in runs]).T
        assert abs(values.mean() - expected) < 4 * values.std() / 150**0.5
        assert 0.75 < errors.square().mean().sqrt() / values.std() < 1.45
    assert float(runs[0].noise_term) == pytest.approx(0.5)


def test_domingos_weights():
    problem = problems.Population([[0.0]], [0])
    result = risk.bias_variance(in_turn(1, 1, 0), problem, losses.ZeroOneLoss(), size=1, trials=3)
    assert [float(term) for term in result.terms().values()] == pytest.approx([2 / 3, 1, -1 / 3])
    assert result.noise_term is None and "bias + noise" in repr(result)

    noisy = problems.Concept(H.Threshold(math.inf), D.Normal(0.0, 1.0), flip=0.2)
    result = risk.bias_variance(in_turn(False, False, False, True), noisy, losses.ZeroOneLoss(), size=1, trials=4)
    assert [float(term) for term in result.terms().values()] == pytest.approx([0.35, 0, 0.25, 0.5 * 0.2])


@pytest.mark.parametrize("kind", ["scores", "logit", "chance"])
def test_log_loss_against_the_definition(kind):
    truth, trials = np.array([0.3, 0.7]), np.array([[0.5, 0.5], [0.1, 0.9], [0.8, 0.2]])
    main = np.exp(np.log(trials).mean(0))
    main /= main.sum()
    expected = [-(truth @ np.log(trials).T).mean(), truth @ np.log(truth / main), (np.log(main / trials) @ main).mean()]
    loss, outputs = {
        "scores": (torch.nn.CrossEntropyLoss(), np.log(trials) + 3),
        "logit": (losses.BCEWithLogitsLoss(), np.log(trials[:, 1] / trials[:, 0])),
        "chance": (losses.BCELoss(), trials[:, 1]),
    }[kind]
    problem = problems.Synthetic(D.Normal(0.0, 1.0), lambda x: 0 * x + math.log(7 / 3), likelihoods.Bernoulli())
    result = risk.bias_variance(in_turn(*outputs), problem, loss, size=1, trials=3, draws=20)
    assert [float(term) for term in result.terms().values()] == pytest.approx([*expected, -truth @ np.log(truth)])


@pytest.mark.parametrize("loss", [losses.ZeroOneLoss(), losses.CrossEntropyLoss()], ids=repr)
@pytest.mark.parametrize("finite", [True, False])
def test_risk_is_that_of_risk_gap(loss, finite):
    problem = problems.Synthetic(D.Normal(torch.zeros(3), 1.0), lambda x: 2 * x, likelihoods.Categorical())
    if finite:
        problem = problems.Population(*(part[0] for part in problem.draw(1, 200, torch.device("cpu"))[:2]))
    learner = learners.MaximumLikelihood(likelihoods.Categorical(), ridge=1.0, intercept=False, outputs=3)
    result = risk.bias_variance(learner, problem, loss, size=15, trials=130, draws=3000)
    expected = risk.risk_gap(learner, problem, loss, sizes=[15], trials=130, draws=3000).mean("true")
    assert float(result.risk) == pytest.approx(float(expected), abs=1e-9 if finite else 4 * expected.stderr.item())
    assert sum(map(float, list(result.terms().values())[1:])) == pytest.approx(float(result.risk))


def test_column_targets_and_row_order_change_nothing():
    x, y = torch.randn(50, 2), torch.randn(50)
    results = [
        risk.bias_variance(PLAIN, problems.Population(*data), torch.nn.MSELoss(), size=20, trials=40)
        for data in ((x, y), (x.flip(0).numpy(), y.flip(0)[:, None]))
    ]
    assert results[0].to_frame().equals(results[1].to_frame())


def test_a_sweep_trades_bias_for_variance():
    ridges = [0.01, 1, 10, 1000]
    result = risk.bias_variance_sweep(
        lambda ridge: learners.LeastSquares(ridge=ridge),
        ridges,
        LINEAR,
        losses.MSELoss(),
        size=14,
        trials=200,
        draws=300,
    )
    assert (result.bias_term.value.diff() > 0).all() and (result.variance_term.value[:3].diff() < 0).all()
    assert result.risk.value.argmin() == 1 and result.to_frame()["value"].tolist() == ridges
    assert plot.bias_variance(result, xlabel="$ridge").get_xscale() == "log"


def test_failed_fits_are_counted_and_unsuitable_requests_refused():
    result = risk.bias_variance(in_turn(1.0, math.nan), LINEAR, losses.MSELoss(), size=1, trials=4, draws=9)
    assert result.diverged == 2 and result.risk.value.isnan() and len(plot.bias_variance(result).patches) == 4
    with pytest.raises(ValueError, match="Population"):
        risk.bias_variance(PLAIN, problems.Holdout([0, 1, 2], [0, 1, 2]), losses.MSELoss(), size=2, trials=5)
    with pytest.raises(ValueError, match="MSELoss, ZeroOneLoss"):
        risk.bias_variance(PLAIN, LINEAR, losses.L1Loss(), size=2, trials=5)


@pytest.mark.parametrize("estimator", [torch.var, lambda sample: np.var(sample, ddof=1)])
def test_the_sample_variance(estimator, device):
    result = risk.estimator_risk(estimator, D.Normal(1e9, 2.0), 4, losses.MSELoss(), size=9, trials=5000, device=device)
    assert near(result.risk, 2 * 16 / 8) and near(result.bias, 0) and near(result.variance, 4)


def test_a_ruled_out_label_makes_the_risk_infinite():
    problem = problems.Concept(H.Threshold(0.0), D.Normal(0.0, 1.0), flip=0.1)
    result = risk.bias_variance(
        in_turn(math.inf, -math.inf), problem, losses.BCEWithLogitsLoss(), size=1, trials=4, draws=9
    )
    assert float(result.risk) == math.inf and "rules out" in repr(result)


def test_zero_one_errors_are_calibrated():
    problem, learner = problems.Population(torch.arange(40), torch.arange(40) % 20 < 11), learners.ERM(H.Intervals(2))
    runs = [risk.bias_variance(learner, problem, losses.ZeroOneLoss(), size=12, trials=50, seed=s) for s in range(40)]
    for name in ("risk", "bias_term", "variance_term"):
        values, errors = torch.tensor([(float(getattr(r, name)), getattr(r, name).stderr) for r in runs]).T
        assert 0.7 < errors.square().mean().sqrt() / values.std() < 1.5


def test_vector_guesses_and_decision_losses():
    means = torch.tensor([0.0, 3.0])
    result = risk.estimator_risk(
        lambda s: s.mean(0) / 2, D.Normal(means, 1.0), means, losses.MSELoss(), size=4, trials=4000
    )
    assert near(result.bias, -means.to(result.truth) / 2) and near(result.variance, 1 / 16)
    assert list(result.to_frame()) == ["guess 0", "guess 1", "loss"] and "Risk" in repr(result)
    assert len(plot.estimator_risk(result, entry=1).lines) == 2
    far = risk.estimator_risk(torch.mean, D.Normal(0.0, 1.0), 0, losses.LargeDeviationLoss(0.5), size=4, trials=4000)
    assert near(far.risk, math.erfc(0.5**0.5))


@pytest.mark.parametrize("draw", [random.random, np.random.default_rng(0).random, lambda: torch.rand(())])
def test_a_randomised_estimator_draws_afresh_in_each_trial(draw):
    result = risk.estimator_risk(
        lambda s: 0 * s[0] + draw(), D.Normal(0.0, 1.0), 0.5, losses.MSELoss(), size=1, trials=900
    )
    assert near(result.variance, 1 / 12)
