"""The settings of a cross entropy, its checks, and the plain torch path."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from torchlt._elementwise import Call, Domain, Formula, ops, reduce, working_dtype
from torchlt.information import surprisal

SHARES = Domain(
    0, 1, "a soft target must hold probabilities", "for class numbers pass integers, with no class dimension"
)


@dataclass(frozen=True, eq=False)
class CrossEntropy(Formula):
    """Its operands are scores (n, classes, ...), a target, and perhaps class weights (classes,)."""

    ignore_index: int | None = None
    smoothing: float = 0.0

    def check(self, operands: Sequence[Tensor]) -> None:
        scores, target = operands[:2]
        if target.ndim == scores.ndim:
            SHARES.check(target)
        elif target.numel():
            least, greatest = target.aminmax()
            if (least.item() < 0 or greatest.item() >= scores.shape[1]) and (
                wrong := self.is_invalid(scores, target)
            ).any():
                raise ValueError(
                    f"target must hold class numbers from 0 to {scores.shape[1] - 1}, got {target[wrong][0].item()}"
                )

    def is_counted(self, labels: Tensor) -> Tensor:
        return torch.ones_like(labels, dtype=torch.bool) if self.ignore_index is None else labels != self.ignore_index

    def is_invalid(self, scores: Tensor, labels: Tensor) -> Tensor:
        return ((labels < 0) | (labels >= scores.shape[1])) & self.is_counted(labels)

    def masses(self, labels: Tensor, weight: Tensor | None, dtype: torch.dtype) -> Tensor:
        """What each labelled example adds to the divisor of a mean."""
        counted = self.is_counted(labels)
        return counted.to(dtype) if weight is None else weight.to(dtype)[labels.clamp(0, len(weight) - 1)] * counted

    def shares(self, soft: Tensor | None, weight: Tensor | None, scores: Tensor) -> Tensor:
        """t, but for a label's own part."""
        even = self.smoothing / scores.shape[1]
        shares = scores.new_full((), even) if soft is None else soft * (1 - self.smoothing) + even if even else soft
        return shares if weight is None else shares * weight.view(-1, *[1] * (scores.ndim - 2))

    def plain(self, operands: Sequence[Tensor], reduction: str, dtype: torch.dtype) -> Tensor:
        scores, target = operands[0].to(working_dtype(dtype)), operands[1]
        weight = operands[2].to(scores.dtype) if len(operands) > 2 else None
        if target.ndim == scores.ndim:
            shares = self.shares(SHARES.poison(target.to(scores.dtype)), weight, scores)
            return reduce(ops.times(shares, surprisal(scores, 1)).sum(1), reduction).to(dtype)
        counted, masses = self.is_counted(target), self.masses(target, weight, scores.dtype)
        terms = surprisal(torch.where(counted[:, None], scores, 0.0), 1)
        own = terms.gather(1, target.clamp(0, scores.shape[1] - 1)[:, None])[:, 0]
        values: Tensor = ops.times(masses * (1 - self.smoothing), own)
        if self.smoothing:
            values = values + ops.times(self.shares(None, weight, scores), terms).sum(1) * counted
        values = values * torch.where(self.is_invalid(scores, target), torch.nan, 1.0)
        if reduction == "mean":  # with nothing counted it is NaN, as in torch, and has no gradient
            total = masses.sum()
            return (values.sum() / torch.where(total == 0, 1.0, total) + torch.where(total == 0, torch.nan, 0.0)).to(
                dtype
            )
        return reduce(values, reduction).to(dtype)

    def slope(self, call: Call, operands: Sequence[Tensor], upstream: Tensor) -> Tensor:
        scores, target = operands[0].to(working_dtype(call.dtype)), operands[1]
        weight = operands[2].to(scores.dtype) if len(operands) > 2 else None
        chances, factor = scores.softmax(1), upstream.to(scores.dtype)
        if target.ndim == scores.ndim:
            shares = self.shares(SHARES.poison(target.to(scores.dtype)), weight, scores)
            slope = chances * shares.sum(1, keepdim=True) - shares
            divisor = scores.numel() // scores.shape[1] if call.reduction == "mean" else 1
            return slope * (factor[:, None] if factor.ndim else factor / divisor)
        # Classes first, so that examples stay along the rows in memory.
        classes = torch.arange(scores.shape[1], device=scores.device).view(-1, *[1] * target.ndim)
        is_own = torch.eq(classes.to(scores.dtype), target.to(scores.dtype)).to(scores.dtype).movedim(0, 1)
        # The label's own entry is minus the sum of the others, which keeps its digits as its chance nears 1.
        others = torch.addcmul(chances, chances, is_own, value=-1)
        slope = torch.addcmul(others, is_own, others.sum(1, keepdim=True), value=-1)
        masses = self.masses(target, weight, scores.dtype)
        if call.reduction == "mean":
            total = masses.sum()
            factor = factor / torch.where(total == 0, 1.0, total)
        factor = torch.where(self.is_invalid(scores, target), torch.nan, factor)
        slope = slope * (masses * factor * (1 - self.smoothing))[:, None]
        if self.smoothing:
            shares = self.shares(None, weight, scores).expand(scores.shape[1:])
            slope = slope + (chances * shares.sum(0) - shares) * (factor * self.is_counted(target))[:, None]
        return torch.where(self.is_counted(target)[:, None], slope, 0.0)  # an ignored row's scores may all be −inf
