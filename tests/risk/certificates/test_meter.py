import copy

import pytest
import torch
from torch import nn

from tests.waits import recorded_waits
from torchlt import losses, metrics, risk


def filled(meter, output, y, size=16):
    for pair in zip(output.split(size), y.split(size), strict=True):
        meter.update(*pair)
    return meter


@pytest.mark.parametrize("loss", [nn.CrossEntropyLoss(), losses.ZeroOneLoss(ignore_index=-100)])
def test_the_mean_is_the_empirical_risk(loss, device):
    output, y = torch.randn(70, 4, 3, device=device, requires_grad=True), torch.randint(4, (70, 3), device=device)
    y[::3, 1:] = -100
    meter = filled(risk.Meter(loss), output, y)
    expected = risk.empirical_risk(None, (output, y), loss)
    for ours in (meter.compute(), copy.deepcopy(meter).compute()):
        assert (float(ours), ours.stderr.item(), ours.n) == pytest.approx((float(expected), expected.stderr.item(), 70))
    meter.reset()
    with pytest.raises(ValueError, match="no example"):
        meter.compute()


def test_the_certificate_is_a_little_wider_than_one_for_a_fixed_size():
    output, y = torch.rand(2, 2000)
    ours = filled(risk.Meter(nn.L1Loss(), loss_range=(0, 1)), output, y).certificate(two_sided=True)
    fixed = risk.certify(None, (output, y), nn.L1Loss(), loss_range=(0, 1), two_sided=True)
    assert 0.5 < (ours.upper - ours.lower) / (fixed.upper - fixed.lower) < 1.5 and ours.lower < 1 / 3 < ours.upper
    assert ours.empirical == pytest.approx(fixed.empirical) and risk.Certificate.from_json(ours.to_json()) == ours


def test_accuracy_is_bounded_from_below():
    output, y = torch.arange(500) % 20 > 0, torch.ones(500)
    meter = filled(risk.Meter(metrics.Accuracy()), output, y)
    assert float(meter.compute()) == pytest.approx(0.95) and 0.9 < meter.certificate().lower < 0.95


def test_updates_do_not_wait_for_a_card(device, monkeypatch):
    monkeypatch.setattr("torchlt._evaluation.late_checks.can_check", lambda tensors: False)
    meter = risk.Meter(nn.L1Loss(), loss_range=(0, 1))
    output, y = torch.rand(2, 64, device=device)
    meter.update(output, y)
    with recorded_waits() as waits:
        filled(meter, output, y)
    assert not waits and meter.compute().n == 128


@pytest.mark.parametrize(
    ("loss", "loss_range", "output", "message"),
    [
        (nn.L1Loss(), None, 0.5, "unbounded"),
        (nn.L1Loss(), (0, 1), 3.0, "a loss of 3.0 is outside"),
        (nn.L1Loss(), (1, 2), 0.25, "a loss of 0.25 is outside"),
        (nn.L1Loss(), (1, 2), 1.0 - 1e-3, "outside"),
        (nn.L1Loss(), (0, 1), torch.nan, "NaN"),
    ],
)
def test_a_loss_out_of_range_is_refused_at_the_certificate(loss, loss_range, output, message):
    meter = filled(risk.Meter(loss, loss_range=loss_range), torch.tensor([output, 1.0]), torch.zeros(2), size=1)
    with pytest.raises(ValueError, match=message):
        meter.certificate()


def test_a_late_refusal_lasts_and_an_early_one_loses_nothing(monkeypatch):
    meter, ones = risk.Meter(losses.ZeroOneLoss()), torch.ones(4, dtype=torch.bool)
    meter.update(ones, torch.zeros(4))
    with pytest.raises(ValueError):
        meter.update(ones, -torch.ones(4))
    meter.update(ones, torch.ones(4))
    assert meter.compute().n == 8
    monkeypatch.setattr("torchlt._evaluation.late_checks.can_check", lambda tensors: False)
    meter.update(ones, -torch.ones(4))
    for _ in range(2):
        with pytest.raises(ValueError):
            meter.certificate()


def test_a_certificate_over_tokens_says_what_it_averages():
    meter = risk.Meter(losses.ZeroOneLoss(ignore_index=-100))
    meter.update(torch.randn(5, 3, 2), torch.tensor([[0, -100]] * 5))
    assert "as a mean over each example's counted targets" in repr(meter.certificate())
