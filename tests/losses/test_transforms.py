"""The losses under everything that torch can do to a function."""

import copy
import pickle

import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.func import grad, jacfwd, jacrev, vmap
from torch.testing import assert_close

from tests.losses.cases import CASES, each_case, each_reduction, value_and_gradients
from torchlt import losses
from torchlt.likelihoods import Gaussian


@each_case
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_finite_differences(case, reduction, device):
    def loss(f, y):
        return case.ours(f, y, reduction)

    inputs = case.inputs((3,), device)
    assert gradcheck(loss, inputs, check_forward_ad=True, check_batched_grad=True, check_batched_forward_grad=True)
    assert gradgradcheck(loss, inputs, check_fwd_over_rev=True, check_batched_grad=True)


@each_case
def test_nested_transforms(case, device):
    f, y = case.inputs((3,), device)
    hessian = torch.autograd.functional.hessian(lambda f: case.oracle(f, y.detach()), f)
    for outer, inner in [(jacfwd, jacfwd), (jacfwd, jacrev), (jacrev, jacfwd), (jacrev, jacrev)]:
        assert_close(outer(inner(case.ours))(f, y), hessian)


@each_case
def test_vmap(case, device):
    f, y = case.inputs((5, 3), device)
    rows = [value_and_gradients(case.oracle, pair) for pair in zip(f, y, strict=True)]
    assert_close(vmap(case.ours)(f, y), torch.stack([row[0] for row in rows]))
    assert_close(vmap(grad(case.ours))(f, y), torch.stack([row[1] for row in rows]))


@each_case
def test_forward_mode(case, device):
    f, y = case.inputs(device=device)
    tangent = torch.randn_like(f)
    with forward_ad.dual_level():
        slope = forward_ad.unpack_dual(case.ours(forward_ad.make_dual(f, tangent), y)).tangent
    assert_close(slope, (value_and_gradients(case.oracle, [f, y])[1] * tangent).sum())


@each_case
def test_compile_without_graph_breaks(case, device):
    torch.compiler.reset()
    compiled = torch.compile(case.ours, fullgraph=True, backend="aot_eager")
    for shape in [(3, 4), (5, 4)]:  # the second is traced with a symbolic size
        inputs = case.inputs(shape, device)
        assert_close(value_and_gradients(compiled, inputs), value_and_gradients(case.oracle, inputs))


def test_inductor_keeps_the_tails(device):
    f = torch.tensor([-17.0, 0.0, 17.0, torch.inf], device=device, requires_grad=True)
    y, loss = torch.tensor([0.0, 0.0, 1.0, 1.0], device=device), losses.BCEWithLogitsLoss(reduction="none")
    compiled = torch.compile(loss, fullgraph=True)
    assert_close(*(value_and_gradients(lambda f, fn=fn: fn(f, y), [f]) for fn in (compiled, loss)), rtol=1e-5, atol=0)


@each_reduction
@pytest.mark.parametrize("name", ["mse", "logits"])
def test_retain_graph(name, reduction, path):
    f, y = CASES[name].inputs(device=path)
    value = CASES[name].ours(f, y, reduction).sum()
    for factor in (1.0, 1.0, 3.0):
        (value * factor).backward(retain_graph=True)
    assert_close(f.grad, 5 * value_and_gradients(lambda *pair: CASES[name].oracle(*pair, reduction), [f, y])[1])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("loss", [losses.MSELoss(), losses.BCEWithLogitsLoss()])
def test_autocast_with_grad_scaler_keeps_small_gradients(loss, dtype, path):
    # Each example's gradient is under 1e-8 until it is scaled: too small for float16.
    centre = -9.0 if isinstance(loss, losses.BCEWithLogitsLoss) else 2.0**-14
    count, layer = 2**14, torch.nn.Linear(1, 1, bias=False, device=path)
    layer.weight.data.fill_(centre)
    scaler, optimizer = torch.amp.GradScaler(path.type), torch.optim.SGD(layer.parameters())
    with torch.autocast(path.type, dtype):
        value = loss(layer(torch.ones(count, 1, device=path)), torch.zeros(count, 1, dtype=dtype, device=path))
    assert value.dtype == torch.float32
    scaler.scale(value).backward()
    scaler.unscale_(optimizer)
    slope = torch.tensor(centre).sigmoid().item() if centre < 0 else 2 * centre
    assert layer.weight.grad.item() == pytest.approx(slope, rel=0.02)


@pytest.mark.parametrize("path", ["default", "fused"], indirect=True)
def test_changing_an_input_before_backward_is_caught(path):
    f, y = CASES["logits"].inputs(device=path)
    hidden = f * 1
    value = CASES["logits"].ours(hidden, y)
    hidden.add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        value.backward()


def test_inference_mode_leaves_no_trace(device):
    case = CASES["logits"]
    inputs = case.inputs((11, 13), device)
    with torch.inference_mode():
        assert_close(case.ours(*inputs), case.oracle(*inputs))
    assert_close(case.ours(*(t.detach() for t in inputs)), case.oracle(*inputs))


def test_meta_tensors_and_export():
    loss, x = losses.BCEWithLogitsLoss(reduction="none"), torch.rand(3)
    assert loss(x.to("meta"), x.to("meta")).shape == (3,)
    assert_close(torch.export.export(loss, (x, x.clone())).module()(x, 1 - x), loss(x, 1 - x))


@pytest.mark.parametrize(
    "loss", [losses.BCEWithLogitsLoss(pos_weight=torch.tensor(2.0)), losses.NegativeLogLikelihood(Gaussian(2.0))]
)
def test_copies(loss):
    x, y = torch.rand(2, 3)
    for twin in (copy.deepcopy(loss), pickle.loads(pickle.dumps(loss))):
        assert twin(x, y) == loss(x, y)


def test_probit_has_a_batching_rule_for_every_step(device, request):
    request.addfinalizer(lambda: torch._C._functorch._set_vmap_fallback_enabled(True))
    torch._C._functorch._set_vmap_fallback_enabled(False)
    case = CASES["probit"]
    f, y = case.inputs((5, 4), device)
    assert_close(vmap(grad(case.ours))(f, y), torch.autograd.grad(5 * case.oracle(f, y), f)[0])
