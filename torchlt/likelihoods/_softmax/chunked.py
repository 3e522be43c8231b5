"""The CPU path: one softmax for each chunk of rows, turned into the gradient in place."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from torchlt._core import memory
from torchlt._elementwise import Call, working_dtype

CORRECTS_GUESS = False
_CHUNK_PER_THREAD = 2**17
_LEAST_CHANCE = 1e-30


def run(call: Call, operands: Sequence[Tensor], upstream: Tensor | None = None) -> list[Tensor]:
    """Give the result and then the gradient for an upstream gradient of 1; or, with ``upstream``, the gradient."""
    if upstream is None and (usual := _usual(call)) is not None:
        scores, labels = operands
        if not (usual.met_negative_labels and labels.min().item() < 0):
            chances, pivot = torch._softmax(scores, 1, False), labels.unsqueeze(1)
            try:
                own = chances.gather(1, pivot)
            except RuntimeError:  # a label that is ignored or wrong. Looking first is then cheaper than failing again
                usual.met_negative_labels = True
            else:
                rest = chances.scatter_(1, pivot, usual.zeros).sum(1, True)
                value = torch.div(rest, own, out=own).log1p_().view(-1).dot(usual.terms)  # inf if a chance underflows
                return [value, chances.scatter_(1, pivot, rest.neg_()).mul_(usual.factor)] if call.slopes else [value]
    return _run_any(call, operands, upstream)


@dataclass
class _Usual:
    factor: Tensor
    terms: Tensor
    zeros: Tensor
    met_negative_labels: bool = False


@lru_cache(maxsize=64)
def _usual(call: Call) -> _Usual | None:
    """For the small call of an ordinary training step, where each conversion of a Python number counts."""
    formula: Any = call.formula
    scores, *others = call.operands
    labelled = len(others) == 1 and others[0].dtype == torch.int64 and len(call.shape) == 2
    plain = not formula.smoothing and (formula.ignore_index is None or formula.ignore_index < 0)
    small = call.reduction != "none" and call.shape.numel() <= min(2**14, _CHUNK_PER_THREAD)
    if not (labelled and plain and small and scores.dtype == call.dtype == working_dtype(call.dtype)):
        return None
    rows = call.shape[0]
    with torch.inference_mode(False):
        factor = torch.tensor(1 / rows if call.reduction == "mean" else 1.0, dtype=call.dtype, device="cpu")
        return _Usual(factor, factor.repeat(rows), factor.new_zeros(rows, 1))


def _run_any(call: Call, operands: Sequence[Tensor], upstream: Tensor | None) -> list[Tensor]:
    formula: Any = call.formula
    scores, target, dtype = operands[0], operands[1], working_dtype(call.dtype)
    weight = operands[2].to(dtype) if len(operands) > 2 else None
    soft, count = target.ndim == scores.ndim, scores.numel() // scores.shape[1]
    masses = counted = None
    if soft:
        formula.check(operands)
    else:
        least, greatest = (end.item() for end in target.aminmax())
        ignores = formula.ignore_index is not None and least <= formula.ignore_index <= greatest
        if least < 0 or greatest >= scores.shape[1]:
            formula.check(operands)
        if ignores or weight is not None:
            masses, counted = formula.masses(target, weight, dtype)[:, None], formula.is_counted(target)[:, None]
            target, count = target * counted[:, 0], masses.sum().item()
    factor: Any = (1 / count if count else torch.nan) if call.reduction == "mean" else 1.0
    scale = factor if upstream is None else (upstream[:, None] if upstream.ndim else upstream).to(dtype) * factor

    step = max(1, _CHUNK_PER_THREAD * torch.get_num_threads() * len(scores) // scores.numel())
    if step >= len(scores):
        values, gradient = _rows(
            formula, scores.to(dtype), target, weight, masses, counted, scale if call.slopes else None, None
        )
    else:
        gradient = memory.empty(scores.shape, scores.dtype, scores.device) if call.slopes else None
        direct = gradient is not None and gradient.dtype == dtype
        buffer, parts = None if direct else scores.new_empty(step, *scores.shape[1:], dtype=dtype), []
        for first in range(0, len(scores), step):
            rows = slice(first, first + step)
            labels = target[rows]
            mass, live, share = (v[rows] if isinstance(v, Tensor) and v.ndim else v for v in (masses, counted, scale))
            out = gradient[rows] if direct else buffer[: len(labels)]  # type: ignore[index]
            parts.append(
                _rows(formula, scores[rows].to(dtype), labels, weight, mass, live, share if call.slopes else None, out)[
                    0
                ]
            )
            if gradient is not None and not direct:
                gradient[rows] = out
        values = torch.cat(parts)
    outputs = [gradient] if call.slopes and gradient is not None else []
    if upstream is None:
        result = values.squeeze(1).clone() if call.reduction == "none" else values.sum().mul_(factor)
        outputs.insert(0, result if dtype == call.dtype else result.to(call.dtype))
    return outputs


def _rows(
    formula: Any,
    scores: Tensor,
    target: Tensor,
    weight: Tensor | None,
    masses: Tensor | None,
    counted: Tensor | None,
    scale: Any,
    out: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    """The losses (rows, 1, ...) and, unless ``scale`` is ``None``, the gradient times it."""
    soft = target.ndim == scores.ndim
    pivot = scores.max(1, keepdim=True).indices if soft else target.unsqueeze(1)
    chances = torch._softmax(scores, 1, False, out=out)
    own = chances.gather(1, pivot)
    rest = chances.scatter_(1, pivot, 0.0).sum(1, keepdim=True)
    values = rest.div(own).log1p_()
    if own.min().item() < _LEAST_CHANCE:
        values = torch.where(own < _LEAST_CHANCE, -scores.log_softmax(1).gather(1, pivot), values)
    total: Any = masses
    if soft or formula.smoothing:
        shares = formula.shares(target.to(scores.dtype) if soft else None, weight, scores).expand_as(scores)
        own_share = shares.gather(1, pivot) + (
            0 if soft else (1 - formula.smoothing) * (1 if masses is None else masses)
        )
        shares = shares.scatter(1, pivot, 0.0)
        others = shares.sum(1, keepdim=True)
        total = own_share + others
        values = torch.sub(scores.gather(1, pivot), scores).mul_(shares).sum(1, keepdim=True).addcmul_(total, values)
        if counted is not None:
            values, scale = values * counted, None if scale is None else scale * counted.to(scores.dtype)
        if scale is not None:
            chances.mul_(total).sub_(shares).scatter_(1, pivot, own * others - own_share * rest).mul_(scale)
        return values, chances
    if scale is not None:
        chances.scatter_(1, pivot, rest.neg_()).mul_(scale if total is None else scale * total)
    return (values if total is None else values * total), chances
