"""The batched decomposition that a card uses, against LAPACK's."""

import pytest
import torch
from torch.testing import assert_close

from tests.waits import recorded_waits
from torchlt.learners import LeastSquares, _svd


def batch_on_any_device(monkeypatch):
    monkeypatch.setattr(_svd, "_pays_to_batch", lambda matrices: max(matrices.shape[1:]) > 32)


def awkward(rows, columns, device):
    """Plain, graded over 14 orders, of rank 3, with repeated columns, all ones, zero, huge and tiny."""
    plain = torch.randn(rows, columns, dtype=torch.float64)
    left, values, right = torch.linalg.svd(plain, full_matrices=False)
    graded = left * torch.logspace(0, -14, len(values), dtype=torch.float64) @ right
    repeated = plain[:, torch.arange(columns) // 2]
    kinds = [plain, graded, left[:, :3] @ right[:3], repeated, plain**0, 0 * plain, 1e200 * plain, 1e-200 * plain]
    return torch.stack(kinds).to(device)


@pytest.mark.parametrize("shape", [(33, 33), (70, 40), (35, 80), (200, 5), (50, 1)])
def test_agrees_with_lapack(shape, device, monkeypatch):
    batch_on_any_device(monkeypatch)
    matrices = awkward(*shape, device)
    left, values, right = _svd.svd(matrices)
    expected = torch.linalg.svdvals(matrices.cpu()).to(device)
    size = expected[:, :1].clamp(min=1e-300)
    assert_close(values / size, expected / size, rtol=1e-13, atol=1e-14)
    assert_close(left * (values / size)[:, None] @ right, matrices / size[..., None], rtol=0, atol=1e-14)
    shorter = right if shape[0] >= shape[1] else left
    identity = torch.eye(min(shape), dtype=torch.float64, device=device)
    assert_close(shorter @ shorter.mT, identity.expand_as(shorter), rtol=0, atol=1e-13)


def flawed_sample(n, p, flaw):
    x = torch.randint(-50, 50, (4, n, p)).double() / 8
    if flaw == "repeats":
        x[..., -3:] = 2 * x[..., :3]
        x[:, -2:] = x[:, :2]
    elif flaw == "two units":
        x = x + 1e3
        x[..., -1] = 1.8 * x[..., 0] + 32
        x[:, -1] = x[:, 0]
    else:
        x = torch.nn.functional.one_hot(torch.randint(p, (4, n)), p).double()
    return x, torch.randn(4, n, 2, dtype=torch.float64)


@pytest.mark.parametrize("flaw", ["repeats", "two units", "one-hot"])
@pytest.mark.parametrize(("n", "p"), [(100, 8), (80, 41), (40, 60)])
@pytest.mark.parametrize("ridge", [0.0, 1e-12])
def test_least_squares_finds_the_same_weights(flaw, n, p, ridge, device, monkeypatch):
    x, y = flawed_sample(n, p, flaw)
    expected = LeastSquares(ridge=ridge).fit(x, y)
    batch_on_any_device(monkeypatch)
    found = LeastSquares(ridge=ridge).fit(x.to(device), y)
    assert_close(found(x.to(device)).cpu(), expected(x), rtol=0, atol=1e-8)
    if not ridge:  # a tiny ridge leaves the weights ill-conditioned
        assert_close(found.weight.cpu(), expected.weight, rtol=0, atol=1e-10)


def test_units_of_a_column_change_no_prediction(device, monkeypatch):
    batch_on_any_device(monkeypatch)
    x, y = (part.to(device) for part in flawed_sample(90, 40, "repeats"))
    moved = x.clone()
    moved[..., 5] *= 2.0**-40
    moved[..., 6] *= 2.0**40
    assert_close(LeastSquares().fit(moved, y)(moved), LeastSquares().fit(x, y)(x), rtol=0, atol=1e-6)


def test_no_large_matrix_goes_to_the_solver_and_a_sweep_waits_once(device, monkeypatch):
    batch_on_any_device(monkeypatch)
    x, y = (part.to(device) for part in flawed_sample(80, 40, "repeats"))
    with recorded_waits() as waits:
        LeastSquares().fit(x.repeat(16, 1, 1), y.repeat(16, 1, 1))
    assert not {"_linalg_svd", "linalg_pinv"} & set(waits) and len(waits) < 30


def test_features_that_overflow_leave_their_trials_nan(device):
    x = torch.full((2, 5, 1), 1e200, dtype=torch.float64, device=device)
    assert LeastSquares(features=torch.square).fit(x, x[..., 0]).weight.isnan().all()
