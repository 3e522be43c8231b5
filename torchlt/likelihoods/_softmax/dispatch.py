"""Checking a cross entropy's arguments, and choosing its path."""

import importlib
import math
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from torchlt._core import fusion
from torchlt._elementwise import Call, Operand, check_reduction, in_plain_torch, is_eager, loss_dtype, one_pass
from torchlt._elementwise.arguments import require_tensors
from torchlt.likelihoods._softmax import chunked
from torchlt.likelihoods._softmax.formula import CrossEntropy


def cross_entropy(
    scores: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int | None, reduction: str, smoothing: float
) -> Tensor:
    require_tensors(scores, target)
    if scores.ndim == 1:  # one example
        batched = target.shape == (1,) and not target.is_floating_point()
        row = target if batched else target[None]
        return cross_entropy(scores[None], row, weight, ignore_index, reduction, smoothing).view(())
    soft = target.dtype.is_floating_point
    if not soft and target.dtype != torch.int64:
        target = target.long()
    operands = [scores, target] if weight is None else [scores, target, weight]
    tracked = torch.is_grad_enabled()
    described = []
    for operand in operands:
        described.append((operand.shape, operand.dtype, tracked and operand.requires_grad))
    dtype = (
        scores.dtype if not soft and scores.dtype == torch.float32 else loss_dtype(scores, target if soft else scores)
    )
    settings: tuple[Any, ...] = (ignore_index, smoothing, reduction, dtype, *described)
    if not is_eager(operands):
        call = _plan(*settings)
    else:
        call, path = route(scores.device, *settings)
        if path is not None:
            result: Tensor = one_pass(call, path, *operands) if call.slopes else path.run(call, operands)[0]
            # The CPU code gives NaN in the corners, such as an infinite score.
            if path is not chunked or math.isfinite((result.detach().sum() if result.ndim else result).item()):
                return result
    return in_plain_torch(call, operands)


@lru_cache(maxsize=256)
def route(device: torch.device, *settings: Any) -> tuple[Call, Any]:
    call = _plan(*settings)
    if call.shape.numel() == 0 or call.slopes not in ((), (0,)):
        return call, None
    if fusion.runs_on(device):
        return call, importlib.import_module("torchlt.likelihoods._softmax.fused")
    return call, chunked if device.type == "cpu" else None


def _plan(ignore_index: int | None, smoothing: float, reduction: str, dtype: torch.dtype, *described: Any) -> Call:
    operands = tuple(Operand(*description) for description in described)
    shape, target = operands[0].shape, operands[1]
    if not 0 <= smoothing <= 1:
        raise ValueError(f"label_smoothing must lie in [0, 1], got {smoothing}")
    expected = shape if target.dtype.is_floating_point else shape[:1] + shape[2:]
    if len(shape) < 2 or shape[1] == 0 or target.shape != expected:
        raise ValueError(
            f"scores of shape {tuple(shape)} need integer class numbers of shape {tuple(shape[:1] + shape[2:])} "
            f"or float probabilities of their own shape, got {target.dtype} of shape {tuple(target.shape)}"
        )
    if len(operands) > 2 and operands[2].shape != shape[1:2]:
        raise ValueError(f"weight needs an entry for each of {shape[1]} classes, got shape {tuple(operands[2].shape)}")
    if target.dtype.is_floating_point and ignore_index is not None and ignore_index >= 0:
        raise ValueError("ignore_index applies to class numbers, not to a soft target")
    slopes = tuple(position for position, operand in enumerate(operands) if operand.wants_gradient)
    formula = CrossEntropy(function=NotImplemented, domains={}, ignore_index=ignore_index, smoothing=smoothing)
    return Call(formula, operands, shape, check_reduction(reduction), dtype, slopes)
