from functools import partial

import pytest
import torch
from scipy import stats

from torchlt import likelihoods, losses

OF_DIFFERENCE = [
    (losses.l1_loss, abs),
    (partial(losses.l1_loss, weight=torch.tensor(2.0)), abs),
    (losses.mse_loss, lambda error: error**2),
    (losses.LpLoss(1), abs),
    (losses.LargeDeviationLoss(10), lambda error: abs(error) > 10),
    (partial(losses.gaussian_nll_loss, var=4.0, full=True), lambda error: -stats.norm(0, 2).logpdf(error)),
    (likelihoods.Gaussian(2.0).nll, lambda error: -stats.norm(0, 2).logpdf(error)),
    (likelihoods.Laplace().nll, lambda error: -stats.laplace.logpdf(error)),
    (likelihoods.StudentT(3).nll, lambda error: -stats.t(3).logpdf(error)),
]


@pytest.mark.parametrize(("loss", "oracle"), OF_DIFFERENCE)
@pytest.mark.parametrize(
    ("start", "dtypes"),
    [
        (1_700_000_000, (torch.int64, torch.int64)),
        (1_700_000_000, (torch.int32, torch.int32)),
        (1_700_000_000, (torch.float32, torch.int64)),
        (1_700_000_000 * 10**9, (torch.int64, torch.int64)),
    ],
)
def test_large_integers_are_subtracted_before_they_are_rounded(loss, oracle, start, dtypes, device):
    prediction = torch.tensor([start], dtype=dtypes[0], device=device)
    value = loss(prediction, torch.tensor([start + 30], dtype=dtypes[1], device=device))
    assert value.dtype == torch.float32 and value.item() == pytest.approx(float(oracle(30)))


def test_far_integers_do_not_wrap():
    far = torch.tensor([2**63 - 1])
    assert losses.l1_loss(far, -far).item() == losses.LpLoss(1)(far, -far).item() == 2.0**64


def test_the_gradient_sees_an_integer_target_whole(device):
    prediction = torch.tensor([1.7e9], device=device, requires_grad=True)
    losses.mse_loss(prediction, torch.tensor([1_700_000_030], device=device)).backward()
    assert prediction.grad.item() == 2 * -30
