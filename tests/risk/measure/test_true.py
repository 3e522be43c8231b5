import pytest
import scipy.integrate
import scipy.special
import torch
from torch import distributions, nn

from torchlt import likelihoods, losses, problems, risk


@pytest.mark.parametrize("loss", [losses.MSELoss(), nn.L1Loss(), losses.NegativeLogLikelihood(likelihoods.Gaussian(2))])
def test_closed_forms_agree_with_monte_carlo(loss, device):
    problem, model = problems.LinearGaussian([1.0, -2.0, 0.5], 0.7), nn.Linear(3, 1, device=device)
    model.bias.data.fill_(1.5)
    exact, sampled = (risk.true_risk(m, problem, loss) for m in (model, nn.Sequential(model)))
    assert exact.stderr == 0 and sampled.n == 100_000
    assert abs(exact.value - sampled.value) < 4 * sampled.stderr < 0.03 * exact.value


def test_a_hooked_layer_is_not_taken_for_linear():
    model = nn.Linear(1, 1)
    model.register_forward_hook(lambda module, args, output: 0 * output)
    assert float(risk.true_risk(model, problems.LinearGaussian([3.0], 0), losses.MSELoss())) == pytest.approx(9, 0.03)


def test_standard_error_covers_the_bayes_risk():
    problem = problems.Synthetic(distributions.Uniform(-1.0, 1.0), lambda x: 3 * x, likelihoods.Bernoulli())
    bayes = scipy.integrate.quad(lambda x: scipy.special.expit(-3 * x), 0, 1)[0]
    runs = [risk.true_risk(lambda x: x, problem, losses.ZeroOneLoss(0.0), seed=seed, draws=500) for seed in range(200)]
    scores = torch.stack([(run.value - bayes) / run.stderr for run in runs])
    assert abs(scores.mean()) < 0.3 and 0.85 < scores.std() < 1.15


def test_population_is_exact():
    x, y, model = torch.randn(50, 2), torch.randn(50), nn.Linear(2, 1)
    estimate = risk.true_risk(model, problems.Population(x, y), losses.MSELoss())
    assert (float(estimate), estimate.stderr) == (pytest.approx((model(x)[:, 0] - y).square().mean().item()), 0)


def test_holdout_is_refused():
    with pytest.raises(ValueError, match="cannot know which rows"):
        risk.true_risk(lambda x: x, problems.Holdout([1.0, 2.0], [1.0, 2.0]), losses.MSELoss())


def test_bad_problems():
    with pytest.raises(ValueError, match="row 1"):
        problems.Population([[1.0], [2.0]], [0, torch.nan])
    with pytest.raises(ValueError, match=r"\(dim,\) or \(\)"):
        problems.Synthetic(distributions.Normal(torch.zeros(2, 2), 1), torch.sin, likelihoods.Gaussian())
    with pytest.raises(ValueError, match="a row for each example"):
        problems.Synthetic(distributions.Normal(0, 1), torch.sum, likelihoods.Gaussian()).draw(
            2, 3, torch.device("cpu")
        )
    with pytest.raises(ValueError, match="noise_std"):
        problems.LinearGaussian([1.0], -1)
