"""The probability of boxes, under distributions whose coordinates are independent and have a cdf."""

import math

import torch
from torch import Tensor
from torch.distributions import Distribution, Independent, MixtureSameFamily

from torchlt._geometry.points import nearest_float
from torchlt.hypotheses import Box, IntervalUnion, Threshold
from torchlt.problems._distributions import in_float64


def corners(hypothesis: object) -> tuple[Tensor, Tensor] | None:
    """A threshold, union of intervals or box as disjoint boxes: low and high corners of shape (boxes, dim)."""
    if type(hypothesis) is Box:
        pairs = [(hypothesis.low, hypothesis.high)]
    elif type(hypothesis) is Threshold:
        pairs = [([hypothesis.at], [math.inf])]
    elif type(hypothesis) is IntervalUnion:
        pairs = [([math.inf], [-math.inf])]
        for low, high in sorted((low, high) for low, high in hypothesis.intervals if low <= high):
            if low <= pairs[-1][1][0] or pairs[-1][0][0] == math.inf:
                (start,), (end,) = pairs.pop()
                low, high = min(low, start), max(high, end)
            pairs.append(([low], [high]))
    else:
        return None
    rounded = [[[x if abs(x) == math.inf else nearest_float(x) for x in corner] for corner in pair] for pair in pairs]
    lows, highs = torch.tensor(rounded, dtype=torch.float64, device="cpu").unbind(1)
    return lows, highs


class ProductCdf:
    """Maps points (..., dim) into the unit cube, where ``inputs`` becomes uniform."""

    def __init__(self, inputs: Distribution, typical: Tensor) -> None:
        self._marginals, self._typical = in_float64(inputs), typical.double()

    @classmethod
    def of(cls, inputs: Distribution, typical: Tensor) -> "ProductCdf | None":
        """``typical`` is one draw. There is none for a discrete or dependent distribution, or one with no cdf."""
        while isinstance(inputs, Independent):
            inputs = inputs.base_dist
        try:
            if inputs.event_shape or not typical.is_floating_point() or getattr(inputs.support, "is_discrete", False):
                return None
            cdf = cls(inputs, typical)
            cdf(typical)
        except NotImplementedError:
            return None
        return cdf

    def __call__(self, x: Tensor) -> Tensor:
        there = x.to(self._typical)
        # Outside the support a cdf's formula may give NaN.
        chances, side = _cdf(self._marginals, there), (there > self._typical).double()
        return torch.where(chances.isnan() | there.isinf(), side, chances).to(x.device)


def _cdf(distribution: Distribution, x: Tensor) -> Tensor:
    if isinstance(distribution, MixtureSameFamily):
        weights = distribution.mixture_distribution.probs.double()
        return (_cdf(distribution.component_distribution, x[..., None]) * weights).sum(-1) / weights.sum(-1)
    low, high = (
        getattr(distribution.support, name, sign * math.inf) for name, sign in (("lower_bound", -1), ("upper_bound", 1))
    )
    chances: Tensor = distribution.cdf(x).detach().double().clamp(0, 1)
    return chances.masked_fill(x <= low, 0.0).masked_fill(x >= high, 1.0)


def volume(low: Tensor, high: Tensor) -> Tensor:
    """Of boxes with corners (..., dim) in the unit cube."""
    return (high - low).clamp(min=0).prod(-1)
