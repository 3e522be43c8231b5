"""The probability of boxes, under distributions whose coordinates are independent and have a cdf."""

import math
from collections.abc import Iterable, Iterator
from typing import TypeGuard

import torch
from torch import Tensor
from torch.distributions import (
    ComposeTransform,
    Distribution,
    Independent,
    MixtureSameFamily,
    Transform,
    TransformedDistribution,
)
from torch.distributions.constraints import Constraint

from torchlt._geometry.points import nearest_float
from torchlt.hypotheses import Box, IntervalUnion, Threshold
from torchlt.problems._distributions import in_float64, unchecked_copy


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
        try:
            self(typical)
        except RuntimeError:  # GeneralizedPareto's cdf compares its parameters with a float32 constant
            self._marginals = unchecked_copy(inputs)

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
        # A formula may give NaN far out, or outside a support that its distribution does not declare.
        chances, side = _cdf(self._marginals, there), (there > self._typical).double()
        return torch.where(chances.isnan() | there.isinf(), side, chances).to(x.device)


def _cdf(distribution: Distribution, x: Tensor) -> Tensor:
    if isinstance(distribution, MixtureSameFamily):
        weights = distribution.mixture_distribution.probs.double()
        return (_cdf(distribution.component_distribution, x[..., None]) * weights).sum(-1) / weights.sum(-1)
    low, high = _ends(distribution, x.device)
    chances = _transformed_cdf(distribution, x) if _inherits_cdf(distribution) else distribution.cdf(x)
    # Outside the support a formula may give anything: that of a Weibull of shape 2 is symmetric about 0.
    return chances.detach().double().clamp(0, 1).masked_fill(x <= low, 0.0).masked_fill(x >= high, 1.0)


def _inherits_cdf(distribution: Distribution) -> TypeGuard[TransformedDistribution]:
    return type(distribution).cdf is TransformedDistribution.cdf


def _transformed_cdf(distribution: TransformedDistribution, x: Tensor) -> Tensor:
    sign: Tensor | int = 1
    for transform in reversed(distribution.transforms):
        x = transform.inv(x)
        sign = sign * transform.sign
    chances = _cdf(distribution.base_dist, x)
    return torch.where(torch.as_tensor(sign, device=x.device) > 0, chances, 1 - chances)


def _ends(distribution: Distribution, device: torch.device) -> tuple[Tensor, Tensor]:
    """The ends of the support. A transformed distribution declares only the range of its last transform."""
    if isinstance(distribution, MixtureSameFamily):
        components = distribution.component_distribution
        low, high = _ends(components, device)
        return low.expand(components.batch_shape).amin(-1), high.expand(components.batch_shape).amax(-1)
    if not _inherits_cdf(distribution):
        return _bounds(distribution.support, device)
    low, high = _ends(distribution.base_dist, device)
    for transform in _steps(distribution.transforms):
        least, greatest = _bounds(transform.domain, device)
        if not ((least <= low) & (high <= greatest)).all():
            raise NotImplementedError("outside its domain a transform need not be monotone, as a square is not")
        images = transform(low), transform(high)
        low, high = torch.minimum(*images), torch.maximum(*images)
    return low, high


def _bounds(constraint: Constraint | None, device: torch.device) -> tuple[Tensor, Tensor]:
    low = torch.as_tensor(getattr(constraint, "lower_bound", -math.inf), dtype=torch.float64, device=device)
    high = torch.as_tensor(getattr(constraint, "upper_bound", math.inf), dtype=torch.float64, device=device)
    return low, high


def _steps(transforms: Iterable[Transform]) -> Iterator[Transform]:
    for transform in transforms:
        yield from _steps(transform.parts) if isinstance(transform, ComposeTransform) else [transform]


def volume(low: Tensor, high: Tensor) -> Tensor:
    """Of boxes with corners (..., dim) in the unit cube."""
    return (high - low).clamp(min=0).prod(-1)
