"""Predictions for a few points at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchlt._core import memory
from torchlt._core.autograd import refuse_second_derivative


def in_chunks(
    function: Callable[[Tensor], tuple[Tensor, ...]], new: Tensor, point_bytes: int, dim: int
) -> tuple[Tensor, ...]:
    """Apply a function of points (..., m, d) to a few at a time, joining its results along ``dim``."""
    length = max(256, memory.chunk_length(point_bytes, new.device))
    if new.shape[-2] <= length:
        return to_points_only(function, new)
    results: tuple[Tensor, ...] = _InChunks.apply(function, new, length, dim)
    return results


def to_points_only(function: Callable[[Tensor], tuple[Tensor, ...]], new: Tensor) -> tuple[Tensor, ...]:
    """Results that are differentiable in ``new`` alone, and keep no graph: backward computes it again."""
    results: tuple[Tensor, ...] = _Recomputed.apply(function, new)
    return results


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Callable[[Tensor], tuple[Tensor, ...]], new: Tensor) -> tuple[Tensor, ...]:
        ctx.function = function
        ctx.save_for_backward(new)
        return tuple(result.clone() for result in function(new.detach()))

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, _slope(ctx.function, ctx.saved_tensors[0], upstream)


class _InChunks(torch.autograd.Function):
    """`_Recomputed` for a few points at a time. Each chunk's results go straight to their place in the whole: kept
    apart, between the next chunks' large temporaries, they would fragment the heap."""

    @staticmethod
    def forward(
        ctx: Any, function: Callable[[Tensor], tuple[Tensor, ...]], new: Tensor, length: int, dim: int
    ) -> tuple[Tensor, ...]:
        ctx.settings = (function, length, dim)
        ctx.save_for_backward(new)
        joined: list[Tensor] = []
        for first in range(0, new.shape[-2], length):
            results = function(new.detach()[..., first : first + length, :])
            joined = joined or [_with_length(result, dim, new.shape[-2]) for result in results]
            for whole, result in zip(joined, results, strict=True):
                whole.narrow(dim, first, result.shape[dim]).copy_(result)
        return tuple(joined)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        function, length, dim = ctx.settings
        (new,) = ctx.saved_tensors
        slopes = torch.zeros_like(new)
        for first in range(0, new.shape[-2], length):
            points = new[..., first : first + length, :]
            slope = _slope(function, points, [weight.narrow(dim, first, points.shape[-2]) for weight in upstream])
            if slope is not None:
                slopes[..., first : first + length, :] = slope
        return None, slopes, None, None


def _with_length(like: Tensor, dim: int, length: int) -> Tensor:
    shape = list(like.shape)
    shape[dim] = length
    return like.new_empty(shape)


def _slope(function: Callable[[Tensor], tuple[Tensor, ...]], new: Tensor, upstream: Sequence[Tensor]) -> Tensor | None:
    """The gradient at ``new`` of the function's results, weighted by ``upstream``."""
    refuse_second_derivative("a Gaussian process")
    with torch.enable_grad():
        new = new.detach().requires_grad_()
        total = torch.stack([(r * weight).sum() for r, weight in zip(function(new), upstream, strict=True)]).sum()
    return torch.autograd.grad(total, new, materialize_grads=True)[0] if total.requires_grad else None
