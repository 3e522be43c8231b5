import math

import mpmath
import pytest
import scipy.stats
import torch

from torchlt import likelihoods, losses


def test_gaussian_samples_follow_the_density(device):
    f = torch.full((5000,), 2.0, device=device)
    draws = likelihoods.Gaussian(0.5).sample(f, torch.Generator(device).manual_seed(0))
    assert scipy.stats.kstest(draws.cpu(), scipy.stats.norm(2, 0.5).cdf).pvalue > 1e-3


def test_bernoulli_samples_follow_the_logit(device):
    f = torch.full((5000,), 1.0, device=device)
    draws = likelihoods.Bernoulli().sample(f, torch.Generator(device).manual_seed(0))
    assert scipy.stats.binomtest(int(draws.sum()), 5000, 1 / (1 + math.exp(-1))).pvalue > 1e-3


@pytest.mark.parametrize("likelihood", [likelihoods.Gaussian(), likelihoods.Bernoulli()])
def test_a_generator_leaves_the_global_one_alone(likelihood):
    state = torch.get_rng_state()
    first, second = (likelihood.sample(torch.zeros(50), torch.Generator().manual_seed(1)) for _ in range(2))
    assert first.equal(second) and torch.get_rng_state().equal(state)


def test_mse_is_the_gaussian_likelihood_rescaled():
    f, y = torch.randn(2, 50, dtype=torch.float64)
    nll = likelihoods.Gaussian(3.0).nll(f, y).mean()
    torch.testing.assert_close(losses.mse_loss(f, y), 18 * (nll - math.log(3 * math.sqrt(2 * math.pi))))


def test_a_users_likelihood_gives_a_loss():
    class Exponential(likelihoods.Likelihood):
        def nll(self, f, y):
            return f + y * (-f).exp()

        def sample(self, f, generator=None):
            return torch.empty_like(f).exponential_(generator=generator) * f.exp()

    assert losses.NegativeLogLikelihood(Exponential(), reduction="sum")(torch.zeros(3), torch.ones(3)) == 3


@pytest.mark.parametrize("scale", [0, -1.0, math.nan, math.inf])
def test_bad_scale(scale):
    with pytest.raises(ValueError, match="scale"):
        likelihoods.Gaussian(scale)


def probit(f, y):
    z = f if y else -f
    return -mpmath.log1p(-mpmath.ncdf(-z)) if z > 0 else -mpmath.log(mpmath.ncdf(z))


EXACT = {
    "gaussian": (likelihoods.Gaussian(2.0), lambda f, y: (f - y) ** 2 / 8 + mpmath.log(8 * mpmath.pi) / 2),
    "laplace": (likelihoods.Laplace(2.0), lambda f, y: abs(f - y) / 2 + mpmath.log(4)),
    "student": (
        likelihoods.StudentT(3, 2.0),
        lambda f, y: 2 * mpmath.log1p((f - y) ** 2 / 12) + mpmath.log(mpmath.pi * mpmath.sqrt(3)),
    ),
    "logit": (likelihoods.Bernoulli(), lambda f, y: mpmath.log1p(mpmath.exp(-f if y else f))),
    "probit": (likelihoods.Bernoulli("probit"), probit),
    "poisson": (likelihoods.Poisson(), lambda f, y: mpmath.exp(f) - y * f),
}


@pytest.mark.parametrize("name", EXACT)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
def test_values_and_three_derivatives_against_mpmath(name, dtype, device):
    likelihood, exact = EXACT[name]
    sizes = [2.0**-20, 0.375, 1.001, 4.875, 5.25, 12, 30, 80, 3e4, 1e15, 1e30]
    f = torch.tensor([sign * size for size in sizes for sign in (1, -1)], dtype=dtype, device=device)
    f = f[f.isfinite() & (f != 1) & (f.abs() < {"probit": 1e5, "poisson": 85, "gaussian": 1e18}.get(name, math.inf))]
    for y in (0, 1):
        target = torch.full_like(f, y)
        for order, values in enumerate([likelihood.nll(f, target), *likelihood.derivatives(f, target)]):
            with mpmath.workdps(150):
                expected = [float(mpmath.diff(lambda t, y=y: exact(t, y), x, order, h=1e-25)) for x in f.tolist()]
            info, expected = torch.finfo(values.dtype), torch.tensor(expected, dtype=torch.float64)
            # A third derivative passes through 0, where only an absolute error makes sense.
            slack = torch.where(f.abs().cpu() < 6, 30 * info.eps, max(info.tiny, 1e-60)) if order else info.tiny
            close = (values.cpu().double() - expected).abs() <= max(
                2 * info.eps, 3e-5 if dtype != torch.float64 else 1e-10
            ) * expected.abs() + slack
            assert (close | (values.cpu() == expected.to(values.dtype))).all(), (
                order,
                f[~close],
                values[~close],
                expected[~close],
            )


def test_poisson_at_a_million_counts():
    f, y = torch.tensor([math.log(1e6)]), torch.tensor([1e6])
    assert likelihoods.Poisson().nll(f, y).item() == pytest.approx(
        -scipy.stats.poisson.logpmf(1e6, f.double().exp().item())
    )


def test_derivatives_of_vectors():
    f, y, likelihood = torch.randn(4, 3, dtype=torch.float64), torch.tensor([0, 1, 2, 1]), likelihoods.Categorical()
    function = lambda f: -f.log_softmax(0)[2]  # noqa: E731
    for derivative in likelihood.derivatives(f, y):
        function = torch.func.jacrev(function)
        torch.testing.assert_close(derivative[2], function(f[2]))


@pytest.mark.parametrize(
    ("likelihood", "law"),
    [
        (likelihoods.Laplace(2.0), scipy.stats.laplace(1, 2)),
        (likelihoods.StudentT(2.5, 2.0), scipy.stats.t(2.5, 1, 2)),
        (likelihoods.StudentT(1e6), scipy.stats.t(1e6, 1)),
        (likelihoods.Poisson(), scipy.stats.poisson(math.e)),
        (likelihoods.Bernoulli("probit"), scipy.stats.bernoulli(scipy.stats.norm.cdf(1))),
        (likelihoods.FromDistribution(lambda f: torch.distributions.Gamma(3.0, f)), scipy.stats.gamma(3)),
    ],
)
def test_samples_mean_and_density_agree_with_scipy(likelihood, law):
    f, state = torch.ones(4000, dtype=torch.float64), torch.get_rng_state()
    draws = likelihood.sample(f, torch.Generator().manual_seed(0))
    assert torch.get_rng_state().equal(state) and likelihood.mean(f)[0].item() == pytest.approx(law.mean())
    assert all(abs((draws <= cut).double().mean() - law.cdf(cut)) < 0.03 for cut in law.ppf([0.05, 0.3, 0.6, 0.95]))
    assert likelihood.nll(f, draws).tolist() == pytest.approx(
        -getattr(law, "logpmf" if hasattr(law, "pmf") else "logpdf")(draws)
    )


def test_categorical_samples():
    f = torch.tensor([0.0, 1.0, -math.inf]).expand(5000, 3)
    shares = likelihoods.Categorical().sample(f, torch.Generator().manual_seed(0)).bincount(minlength=3) / 5000
    torch.testing.assert_close(shares, likelihoods.Categorical().mean(f[0]), rtol=0, atol=0.02)


def test_learnt_and_predicted_scales():
    f, y, learnt = torch.randn(9, 2, requires_grad=True), torch.randn(9), likelihoods.Gaussian(2.0, learn_scale=True)
    for likelihood, given, scale, wanted in [
        (learnt, f[:, 0], learnt.log_scale.exp(), learnt.log_scale),
        (likelihoods.Gaussian("predicted"), f, f[:, 1].exp(), f),
    ]:
        values = likelihood.nll(given, y), -torch.distributions.Normal(f[:, 0], scale).log_prob(y)
        torch.testing.assert_close(*([value, *torch.autograd.grad(value.sum(), wanted)] for value in values))


def test_the_probits_closed_derivatives_equal_those_of_its_formula():
    probit = likelihoods.Bernoulli("probit")
    f = torch.tensor([-300.0, -30, -5.01, -4.99, -1, 0, 2, 8, 45], dtype=torch.float64).repeat(3)
    y = torch.tensor([0.0, 0.3, 1.0], dtype=torch.float64).repeat_interleave(9)
    by_autograd = likelihoods.Likelihood.derivatives(probit, f, y)
    torch.testing.assert_close(probit.derivatives(f, y), by_autograd, rtol=1e-7, atol=1e-12)
