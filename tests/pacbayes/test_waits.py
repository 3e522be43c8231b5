"""A PAC-Bayes training step reads no value from a card."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.waits import recorded_waits
from torchlt import bounds, pacbayes
from torchlt.pacbayes._unchecked_bound import unchecked_pac_bayes


@pytest.fixture
def posterior(device):
    return pacbayes.GaussianPosterior(nn.Linear(3, 2).to(device), learn_scale=True).train()


def test_a_step_waits_for_nothing_on_the_device(posterior, device):
    x = torch.randn(50, 3, device=device)

    def step():
        torch.manual_seed(1)
        value = pacbayes.objective(posterior, x, x[:, 0] > 0, n=1000)
        return value, *torch.autograd.grad(value, [*posterior.shifts, *posterior.log_ratios, posterior.log_widths])

    with recorded_waits() as waits:
        found = step()
    assert len(waits) == 2  # n and delta, which are on the host
    assert_close(found, step())


@pytest.mark.parametrize("n", [1, 30, 10**4, 10**9])
def test_the_unchecked_bound_is_the_bound(n, device):
    rates = torch.logspace(-7, -0.0223, 60, dtype=torch.float64, device=device)
    divergences = torch.logspace(-2, 10, 80, dtype=torch.float64, device=device)
    rate, divergence = (part.clone().requires_grad_() for part in torch.meshgrid(rates, divergences, indexing="ij"))
    found, expected = (bound(rate, n, divergence, 0.05) for bound in (unchecked_pac_bayes, bounds.pac_bayes))
    assert_close(found, expected, rtol=1e-10, atol=0)
    slopes = [torch.autograd.grad(value.sum(), [rate, divergence]) for value in (found, expected)]
    assert_close(*slopes, rtol=1e-7, atol=1e-10)


def test_a_label_out_of_range_gives_nan_and_certify_names_it(posterior, device):
    x = torch.randn(4, 3, device=device)
    y = torch.tensor([0, 1, 2, 0], device=device)
    with recorded_waits():
        assert pacbayes.objective(posterior, x, y, n=1000).isnan()
        with pytest.raises(ValueError, match="a label names a class that it does not score"):
            pacbayes.certify(posterior, (x, y))
        with pytest.raises(ValueError, match="delta must be"):
            pacbayes.objective(posterior, x, y, n=1000, delta=2.0)


def test_the_priors_rows_are_refused_in_a_late_batch(device):
    x = torch.randn(40, 3, device=device)
    y = x[:, 0] > 0
    model = pacbayes.fit(lambda: nn.Linear(3, 2), (x, y), prior_epochs=1, epochs=0, passes=1, device=device)
    joined = torch.cat([torch.randn_like(x), x]), y.repeat(2)
    with pytest.raises(ValueError, match="rows that trained the prior"), recorded_waits():
        pacbayes.certify(model, joined, batch_size=10)
