"""Every path gives the oracle's value and gradients, in every dtype and layout."""

from functools import partial

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from tests.losses.cases import CASES, each_case, each_reduction, value_and_gradients
from torchlt import losses


@each_case
@each_reduction
@pytest.mark.parametrize("scaled", [False, True])
def test_value_and_gradients(case, reduction, scaled, path):
    inputs = case.inputs((2, 3, 7), path)
    upstream = torch.randn((2, 3, 7) if reduction == "none" else ()) if scaled else None
    ours, oracle = (value_and_gradients(partial(loss, reduction=reduction), inputs, upstream) for loss in case[:2])
    assert_close(ours, oracle, rtol=1e-12, atol=1e-13)


@each_case
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_narrow_dtypes_round_once(case, reduction, dtype, path):
    inputs = case.inputs((3, 7), path, dtype)
    ours = value_and_gradients(partial(case.ours, reduction=reduction), inputs)
    exact = value_and_gradients(partial(case.oracle, reduction=reduction), [tensor.double() for tensor in inputs])
    assert all(tensor.dtype == dtype for tensor in ours)
    assert_close(ours, exact, check_dtype=False, rtol=torch.finfo(dtype).eps + 2e-6, atol=5e-6)


LAYOUTS = {
    "transposed": lambda t: t.transpose(0, 3).contiguous().transpose(0, 3),
    "channels last": lambda t: t.contiguous(memory_format=torch.channels_last),
    "strided": lambda t: t.repeat_interleave(2, -1)[..., ::2],
    "expanded": lambda t: t[:, :1].expand_as(t),
    "constant": lambda t: t[0, 0, 0, 0].expand_as(t),
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("sides", [(0,), (1,), (0, 1)])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_layouts(layout, sides, reduction, path):
    case = CASES["logits weighted"]
    inputs = [layout(t) if side in sides else t for side, t in enumerate(case.inputs((2, 3, 2, 4), path))]
    assert_close(*(value_and_gradients(partial(loss, reduction=reduction), inputs) for loss in case[:2]))


@pytest.mark.parametrize("shapes", [((4, 3), (3,)), ((4, 1), (4, 3)), ((4, 3), ()), ((1, 6), (6,)), ((), ())])
@each_reduction
def test_one_side_may_broadcast(shapes, reduction, path):
    inputs = [torch.randn(shape, device=path, requires_grad=True) for shape in shapes]
    ours = value_and_gradients(partial(losses.mse_loss, reduction=reduction), inputs)
    oracle = value_and_gradients(lambda *pair: F.mse_loss(*torch.broadcast_tensors(*pair), reduction=reduction), inputs)
    assert_close(ours, oracle)


@pytest.mark.parametrize("shape", [(), (4,), (3, 1), (2, 1, 4), (2, 1, 1), (2, 3, 4)])
def test_weights_broadcast_and_get_gradients(shape, path):
    def oracle(f, y, weight, pos_weight):
        return -(weight * (pos_weight * y * F.logsigmoid(f) + (1 - y) * F.logsigmoid(-f))).mean()

    def ours(f, y, weight, pos_weight):
        return losses.binary_cross_entropy_with_logits(f, y, weight, pos_weight=pos_weight)

    weights = [torch.rand(shape, dtype=torch.float64, device=path, requires_grad=True) for _ in range(2)]
    inputs = CASES["logits"].inputs((2, 3, 4), path) + weights
    assert_close(value_and_gradients(ours, inputs), value_and_gradients(oracle, inputs))


@each_case
@each_reduction
def test_empty(case, reduction, device):
    inputs = case.inputs((0, 3), device)
    assert_close(
        *(value_and_gradients(partial(loss, reduction=reduction), inputs) for loss in case[:2]), equal_nan=True
    )


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.float16, torch.float64])
@pytest.mark.parametrize("name", ["mse", "logits", "probabilities"])
def test_label_dtype_changes_nothing(name, dtype, path):
    prediction, labels = CASES[name].inputs((20,), path, torch.float32)[0], torch.rand(20, device=path) > 0.5
    ours = value_and_gradients(lambda f: CASES[name].ours(f, labels.to(dtype)), [prediction])
    assert_close(
        ours,
        value_and_gradients(lambda f: CASES[name].oracle(f, labels.float()), [prediction]),
        check_dtype=False,
        rtol=1e-5,
        atol=1e-6,
    )


@pytest.mark.parametrize("name", ["mse", "logits weighted"])
@each_reduction
def test_large(name, reduction, device):
    inputs = CASES[name].inputs((1031, 1033), device, torch.float32)
    ours = value_and_gradients(partial(CASES[name].ours, reduction=reduction), inputs)
    exact = value_and_gradients(partial(CASES[name].oracle, reduction=reduction), [t.double() for t in inputs])
    assert_close(ours, exact, check_dtype=False, rtol=1e-5, atol=2e-5 if reduction != "mean" else 1e-10)


@pytest.mark.parametrize("path", ["fused"], indirect=True)
@each_reduction
@pytest.mark.parametrize("shape", [(131, 101), (131, 112)], ids=["ragged", "whole vectors"])
def test_fused_across_programs(shape, reduction, path, monkeypatch):
    monkeypatch.setattr("torchlt._elementwise.fused._MOST_PROGRAMS", 3)
    case = CASES["logits weighted"]
    inputs = case.inputs(shape, path)
    for upstream in (None, torch.full(shape if reduction == "none" else (), 3.0)):
        assert_close(*(value_and_gradients(partial(loss, reduction=reduction), inputs, upstream) for loss in case[:2]))


def test_results_are_the_callers_own(path):
    f, y = CASES["logits"].inputs((12,), path)
    first = CASES["logits"].ours(f, y, "none")
    kept = first.detach().clone()
    CASES["logits"].ours(-f, y, "none")
    assert_close(first, kept)
    first.mul_(2).sum().backward()
    assert_close(f.grad, 2 * (f.sigmoid() - y))
