import pytest
import torch
from scipy import stats
from torch import distributions as D

from torchlt import learners, losses, problems, risk
from torchlt.hypotheses import Threshold
from torchlt.likelihoods import Bernoulli, Gaussian, Poisson, StudentT

WEIBULL, SHIFT = D.Weibull(1.0, 2.0), D.AffineTransform(5.0, 1.0)
SHIFTED = stats.weibull_min(2, loc=5).cdf
HALVES = D.Categorical(torch.ones(2))


def mass_between(low, high, inputs):
    problem = problems.Concept(Threshold(high), inputs)
    return risk.true_risk(Threshold(low), problem, losses.ZeroOneLoss())


@pytest.mark.parametrize(
    ("inputs", "cdf"),
    [
        (D.TransformedDistribution(WEIBULL, SHIFT), SHIFTED),
        (D.TransformedDistribution(WEIBULL, D.AffineTransform(5.0, -1.0)), stats.weibull_max(2, loc=5).cdf),
        (
            D.TransformedDistribution(WEIBULL, D.ComposeTransform([D.PowerTransform(0.5), SHIFT])),
            stats.weibull_min(4, loc=5).cdf,
        ),
        (D.TransformedDistribution(D.HalfNormal(1.0), SHIFT), stats.halfnorm(5).cdf),
        (D.TransformedDistribution(D.Kumaraswamy(2.0, 1.0), SHIFT), stats.beta(2, 1, loc=5).cdf),
        (D.TransformedDistribution(D.InverseGamma(2.0, 1.0), SHIFT), stats.invgamma(2, loc=5).cdf),
        (D.TransformedDistribution(D.MixtureSameFamily(HALVES, WEIBULL.expand([2])), SHIFT), SHIFTED),
        (D.MixtureSameFamily(HALVES, D.TransformedDistribution(WEIBULL.expand([2]), SHIFT)), SHIFTED),
        (D.Gumbel(5.0, 1.0), stats.gumbel_r(5).cdf),
        (D.LogNormal(0.0, 1.0), stats.lognorm(1).cdf),
        (D.Pareto(5.0, 2.0), stats.pareto(2, scale=5).cdf),
        *[(D.GeneralizedPareto(5.0, 1.0, shape), stats.genpareto(shape, loc=5).cdf) for shape in (-0.5, 0.0, 0.5)],
    ],
)
def test_exact_risk_holds_inside_and_outside_the_support(inputs, cdf):
    for low, high in ((4.0, 6.0), (-3.0, 4.5), (5.5, 9.0), (-9.0, 30.0)):
        estimate = mass_between(low, high, inputs)
        assert estimate.n == 0 and float(estimate) == pytest.approx(cdf(high) - cdf(low), abs=1e-6)


@pytest.mark.parametrize("transform", [D.PowerTransform(2.0), D.AbsTransform()])
def test_a_transform_that_folds_the_line_is_measured_by_draws(transform):
    estimate = mass_between(-1.0, 1.0, D.TransformedDistribution(D.Normal(0.0, 1.0), transform))
    assert abs(float(estimate) - stats.chi2(1).cdf(1)) < 4 * estimate.stderr


@pytest.mark.parametrize("function", [lambda x: x + 1e6, lambda x: 1e6 * x, lambda x: x @ torch.zeros(1) + 1e6])
def test_large_targets_keep_their_noise(function):
    problem = problems.Synthetic(D.Uniform(0.0, 1.0), function, Gaussian(0.01))
    result = risk.risk_gap(learners.LeastSquares(), problem, losses.MSELoss(), sizes=[500], trials=50)
    assert float(result.mean("true")) == pytest.approx(0.01**2, rel=0.06)
    assert float(result.mean("empirical")) == pytest.approx(0.01**2, rel=0.06)


@pytest.mark.parametrize("likelihood", [Gaussian(0.001), StudentT(1), Bernoulli(), Poisson()])
def test_ordinary_targets_are_drawn_as_a_plain_loop_would(likelihood):
    inputs = D.Uniform(0.0, 6.0)
    torch.manual_seed(0)
    _, y, _ = problems.Synthetic(inputs, torch.sin, likelihood).draw(1, 20, torch.device("cpu"))
    torch.manual_seed(0)
    torch.testing.assert_close(y[0], likelihood.sample(inputs.sample((20,)).sin()), rtol=0, atol=0)
