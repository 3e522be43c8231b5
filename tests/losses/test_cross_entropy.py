import math
from functools import partial

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.func import grad, jacfwd, vmap
from torch.nn import functional as F
from torch.testing import assert_close

from tests.losses.cases import each_reduction, value_and_gradients
from torchlt.losses import CrossEntropyLoss, cross_entropy


def example(shape, soft, device="cpu", dtype=torch.float64):
    scores = (2 * torch.randn(shape, device=device)).to(dtype).requires_grad_()
    if soft:
        return scores, torch.rand(shape, device=device).softmax(1).to(dtype)
    labels = torch.randint(shape[1], (shape[0], *shape[2:]), device=device)
    return scores, labels.masked_fill(torch.rand(labels.shape, device=device) < 0.2, -100)


@each_reduction
@pytest.mark.parametrize("shape", [(9, 5), (3, 40, 2, 2)])
@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize(("weighted", "smoothing"), [(False, 0.0), (True, 0.0), (False, 0.1), (True, 0.1)])
def test_agrees_with_torch(shape, soft, weighted, smoothing, reduction, path):
    scores, target = example(shape, soft, path)
    options = {"weight": torch.rand(shape[1]).to(scores) if weighted else None, "label_smoothing": smoothing}
    for upstream in (None, torch.randn((shape[0], *shape[2:]) if reduction == "none" else ())):
        pair = (
            partial(loss, target=target, reduction=reduction, **options) for loss in (cross_entropy, F.cross_entropy)
        )
        assert_close(*(value_and_gradients(loss, [scores], upstream) for loss in pair), rtol=1e-11, atol=1e-12)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_narrow_dtypes_many_classes_and_strides(dtype, path):
    scores, target = example((3, 5000), False, path, dtype)
    scores, target = scores.T.contiguous().T, target.clamp(min=0).int()
    ours = value_and_gradients(partial(cross_entropy, target=target, reduction="sum"), [scores])
    exact = value_and_gradients(partial(F.cross_entropy, target=target.long(), reduction="sum"), [scores.double()])
    assert_close(ours, exact, check_dtype=False, rtol=torch.finfo(dtype).eps + 1e-5, atol=1e-7)


@pytest.mark.parametrize("path", ["fused"], indirect=True)
@each_reduction
@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((1, 1), torch.float64),
        ((1500, 2), torch.float64),  # more labels than one block
        ((9, 131), torch.float32),
        ((9, 2051), torch.float32),  # rows that start at each place in a vector
        ((5, 2051), torch.float64),
        ((3, 19, 7, 11), torch.float64),
    ],
)
def test_fused_across_tiles_and_programs(shape, dtype, soft, reduction, path, monkeypatch):
    monkeypatch.setattr("torchlt._elementwise.fused._MOST_PROGRAMS", 3)
    monkeypatch.setattr("torchlt.likelihoods._softmax.fused._MASS_PARTS.value", 2)
    scores, target = example(shape, soft, path, dtype)
    weight = torch.rand(shape[1]).to(scores)
    options = {"target": target, "weight": weight, "label_smoothing": 0.1, "reduction": reduction}
    for upstream in (None, torch.randn((shape[0], *shape[2:]) if reduction == "none" else ())):
        ours = value_and_gradients(partial(cross_entropy, **options), [scores], upstream)
        oracle = value_and_gradients(partial(F.cross_entropy, **options), [scores], upstream)
        assert_close(ours, oracle, equal_nan=True)


@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize("lead", [20.0, 80.0, math.inf, -200.0])
def test_tails(lead, soft, path):
    scores = torch.tensor([[lead, 0.0, -math.inf]], device=path, requires_grad=True)
    target = torch.tensor([[1.0, 0, 0]] if soft else [0], device=path)
    value, slope = value_and_gradients(partial(cross_entropy, target=target), [scores])
    odds = math.exp(-lead)
    expected = [math.log1p(odds), -odds / (1 + odds), odds / (1 + odds), 0]
    assert [value.item(), *slope[0].tolist()] == pytest.approx(expected, rel=2e-5, abs=0)


@pytest.mark.parametrize("soft", [False, True])
def test_transforms(soft, device):
    (scores, target), weight = example((4, 3), soft, device), torch.rand(3, dtype=torch.float64, device=device)
    ours, oracle = (partial(loss, weight=weight, label_smoothing=0.1) for loss in (cross_entropy, F.cross_entropy))
    inputs = [scores, target.requires_grad_(soft)]
    assert gradcheck(ours, inputs, check_forward_ad=True, check_batched_grad=True) and gradgradcheck(ours, inputs)
    assert_close(jacfwd(jacfwd(ours))(*inputs), torch.autograd.functional.hessian(lambda s: oracle(s, target), scores))
    assert_close(vmap(grad(ours))(scores[None], target[None])[0], grad(oracle)(*inputs))
    torch.compiler.reset()
    assert_close(torch.compile(ours, fullgraph=True, backend="aot_eager")(*inputs), oracle(*inputs))


def test_autocast_scaling_and_a_second_backward(path):
    scores = torch.tensor([[12.0, 0.0]] * 1024, dtype=torch.float16, device=path, requires_grad=True)
    with torch.autocast(path.type, torch.float16):
        value = CrossEntropyLoss()(scores, torch.zeros(1024, dtype=torch.int64, device=path))
    for _ in range(2):
        (value * 2**16).backward(retain_graph=True)
    assert value.dtype == torch.float32 and scores.grad[0, 1].item() == pytest.approx(128 * math.exp(-12), rel=2e-3)


def test_nothing_counted_is_nan_with_no_gradient(path):
    scores = example((4, 3), False, path)[0]
    value, slope = value_and_gradients(partial(cross_entropy, target=torch.full((4,), -100, device=path)), [scores])
    assert value.isnan() and (slope == 0).all()


def test_bad_targets(path, request):
    scores = torch.zeros(2, 3, device=path)
    for target in (torch.tensor([0, 3]), torch.tensor([0, -1]), torch.tensor([[1.0, 0, 0], [2, -1, 0]])):
        if path.type == "cpu" and request.node.callspec.params["path"] != "fused":
            with pytest.raises(ValueError, match="must hold"):
                cross_entropy(scores, target)
        else:
            assert cross_entropy(scores, target.to(path), reduction="none").isnan().tolist() == [False, True]
    with pytest.raises(ValueError, match=r"\(2, 3\).*\(2, 1\)"):
        cross_entropy(scores, torch.zeros(2, 1, dtype=torch.int64, device=path))


@pytest.mark.parametrize("transformed", [False, True])
def test_the_likeliest_of_many_classes_keeps_its_gradient(transformed, device):
    scores, target = torch.randn(1, 300_000, device=device), torch.randn(1, 300_000, device=device).softmax(1)
    loss = torch.vmap(cross_entropy) if transformed else cross_entropy
    (found,) = torch.autograd.grad(loss(scores.requires_grad_(), target).sum(), scores)
    expected = scores.double().softmax(1) * target.double().sum() - target
    assert (found - expected).abs().max() < 2e-5 * expected.abs().max()
