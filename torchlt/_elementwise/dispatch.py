"""Choosing a path for a formula, and giving the fast ones to autograd."""

import importlib
import math
from collections.abc import Sequence
from functools import lru_cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from torchlt._batching import is_recording
from torchlt._core import fusion
from torchlt._elementwise import chunked
from torchlt._elementwise.arguments import (
    LONG_INTEGERS,
    difference,
    is_autocast,
    loss_dtype,
    loss_shape,
    plan_call,
    require_tensors,
)
from torchlt._elementwise.formula import Call, Formula, working_dtype

_ORDINARY = (Tensor, torch.nn.Parameter)


def apply(
    formula: Formula,
    prediction: Tensor,
    target: Tensor,
    parameters: Sequence[Tensor | float],
    reduction: str,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Check a loss's arguments, evaluate its formula and reduce it. Small calls are all overhead: keep this lean."""
    require_tensors(prediction, target)
    if formula.of_difference and (prediction.dtype in LONG_INTEGERS or target.dtype in LONG_INTEGERS):
        loss_shape(prediction, target)
        dtype = dtype or loss_dtype(prediction, target)
        prediction = difference(prediction, target)
        target = torch.zeros_like(prediction)
    operands = [prediction, target]
    if prediction.ndim != target.ndim:
        operands = _matched(prediction, target)
    if parameters:
        operands += [_as_operand(parameter, *operands[:2]) for parameter in parameters]
    tracked, autocast = torch.is_grad_enabled(), prediction.dtype != torch.float32 and is_autocast(prediction)
    described = []
    for operand in operands:
        described.append((operand.shape, operand.dtype, tracked and operand.requires_grad))
    if is_eager(operands):
        call, path = route(operands[0].device, formula, reduction, dtype, autocast, *described)
        if path is not None:
            result: Tensor = one_pass(call, path, *operands) if call.slopes else path.run(call, operands)[0]
            # The CPU code skips the corners, such as 0 · inf, and gives NaN for them.
            if path is not chunked or not math.isnan((result.detach().sum() if result.ndim else result).item()):
                return result
    else:
        call = plan_call(formula, reduction, dtype, autocast, *described)
    return in_plain_torch(call, operands)


def in_plain_torch(call: Call, operands: Sequence[Tensor]) -> Tensor:
    """Evaluate with ordinary operations, which any transform can follow."""
    if can_check(operands):
        call.formula.check([operand.detach() for operand in operands])
    elif call.slopes == (0,) and not torch.compiler.is_compiling() and is_recording():
        result: Tensor = _Recorded.apply(call, *operands)
        return result
    return call.formula.plain(operands, call.reduction, call.dtype)


@lru_cache(maxsize=512)
def route(device: torch.device, *description: Any) -> tuple[Call, ModuleType | None]:
    """A kind of call, and the module that runs it fast, if one does."""
    call = plan_call(*description)
    if call.shape.numel() == 0:
        return call, None
    if fusion.runs_on(device):
        fusable = call.formula.can_fuse(len(call.operands))
        return call, importlib.import_module("torchlt._elementwise.fused") if fusable else None
    return call, chunked if device.type == "cpu" else None


def _matched(prediction: Tensor, target: Tensor) -> list[Tensor]:
    """The pair on one device, and with at least one of them at the result's shape."""
    shape = loss_shape(prediction, target)
    if prediction.ndim == 0 and prediction.is_cpu:
        prediction = prediction.to(target.device)
    return [side.view(shape) if side.numel() == math.prod(shape) else side for side in (prediction, target)]


def _as_operand(parameter: Tensor | float, prediction: Tensor, target: Tensor) -> Tensor:
    if isinstance(parameter, Tensor):
        return parameter
    return torch.full((), parameter, dtype=working_dtype(loss_dtype(prediction, target)), device=prediction.device)


def can_check(tensors: Sequence[Tensor]) -> bool:
    """Whether reading these tensors' values would neither wait for a device nor break a trace."""
    return is_eager(tensors, duals=True) and all(tensor.is_cpu for tensor in tensors)


def is_eager(tensors: Sequence[Tensor], duals: bool = False) -> bool:
    """Whether nothing follows these tensors but reverse-mode autograd and, if ``duals``, forward mode."""
    if torch.compiler.is_compiling():
        return False
    for tensor in tensors:
        if type(tensor) not in _ORDINARY:
            return False
    return (duals or forward_ad._current_level < 0) and not (
        torch._C._are_functorch_transforms_active() or torch._C._len_torch_dispatch_stack() or torch._C._is_tracing()
    )


class _OnePass(torch.autograd.Function):
    """Computes the gradients of a reduced loss along with its value, on the guess that backward starts from 1."""

    @staticmethod
    def forward(ctx: Any, call: Call, path: Any, *operands: Tensor) -> Tensor:
        outputs: list[Tensor] = path.run(call if call.guesses else call.without_gradients, operands)
        ctx.state = call, path, outputs
        ctx.save_for_backward(*operands)
        return outputs.pop(0)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (call, path, gradients), operands = ctx.state, ctx.saved_tensors
        ctx.state = call, path, None  # autograd may keep and change these buffers, so a second backward makes its own
        if torch.is_grad_enabled() or not is_eager([upstream]) or torch._C._functorch.is_legacy_batchedtensor(upstream):
            gradients = _differentiable_gradients(call, operands, upstream)
        elif not call.guesses:
            gradients = path.run(call, operands, upstream)
        else:
            gradients = gradients or path.run(call, operands)[1:]  # as the first time, to the last bit
            if path.CORRECTS_GUESS:
                path.run(call, operands, upstream, guessed=gradients)
            elif upstream.item() != 1 and all(gradient.element_size() >= 4 for gradient in gradients):
                torch._foreach_mul_(gradients, upstream.item())
            elif upstream.item() != 1:  # scaling a rounded half-precision number would lose digits
                gradients = path.run(call, operands, upstream)
        results: list[Tensor | None] = [None] * (2 + len(operands))
        for position, gradient in zip(call.slopes, gradients, strict=True):
            results[2 + position] = gradient  # autograd sums a broadcast gradient, and casts it
        return tuple(results)


class _Recorded(torch.autograd.Function):
    """For a training step that is recorded and repeated. The slope's own formula takes a tenth of autograd's calls."""

    @staticmethod
    def forward(ctx: Any, call: Call, *operands: Tensor) -> Tensor:
        ctx.call = call
        ctx.save_for_backward(*operands)
        return call.formula.plain(operands, call.reduction, call.dtype)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        call, operands = ctx.call, ctx.saved_tensors
        if torch.is_grad_enabled():
            (slope,) = _differentiable_gradients(call, operands, upstream)
        else:
            slope = call.formula.slope(call, operands, upstream)
        return None, slope, *[None] * (len(operands) - 1)


def _differentiable_gradients(call: Call, operands: Sequence[Tensor], upstream: Tensor) -> Sequence[Tensor]:
    def plain(*variables: Tensor) -> Tensor:
        args = dict(enumerate(operands)) | dict(zip(call.slopes, variables, strict=True))
        return call.formula.plain(list(args.values()), call.reduction, call.dtype)

    gradients: Sequence[Tensor] = torch.func.vjp(plain, *(operands[position] for position in call.slopes))[1](upstream)
    return gradients


# Function.apply first looks for torch.func transforms, which `apply` has ruled out, at a cost of microseconds.
one_pass = super(torch.autograd.Function, _OnePass).apply
