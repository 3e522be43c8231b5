"""Predictions for a few points at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchlt._core import memory
from torchlt._elementwise.dispatch import is_eager
from torchlt.gp._crew import SILENT, Crew

OfPoints = Callable[[Tensor], tuple[Tensor, ...]]
_FEWEST_POINTS = 256


def in_chunks(function: OfPoints, new: Tensor, point_bytes: int, dim: int, crew: Crew = SILENT) -> tuple[Tensor, ...]:
    """Apply a function of points (..., m, d) to a few at a time, joining its results along ``dim``."""
    length = max(_FEWEST_POINTS, memory.chunk_length(point_bytes, new.device))
    if new.shape[-2] <= length:
        with torch.set_grad_enabled(follows_gradients(new)):
            return function(new)
    if is_eager([new]):
        results: tuple[Tensor, ...] = _InChunks.apply(function, new, length, dim, crew)
        return results
    parts = zip(*map(function, new.split(length, -2)), strict=True)
    return tuple(torch.cat(part, dim) for part in parts)


def follows_gradients(new: Tensor) -> bool:
    """Whether a prediction needs a graph. A kernel may reach parameters of its own, which are no reason for one."""
    return torch.is_grad_enabled() and (new.requires_grad or not is_eager([new]))


class _InChunks(torch.autograd.Function):
    """It keeps no graph: backward computes each chunk again. Each chunk's results go straight to their place in the
    whole: kept apart, between the next chunks' large temporaries, they would fragment the heap."""

    @staticmethod
    def forward(ctx: Any, function: OfPoints, new: Tensor, length: int, dim: int, crew: Crew) -> tuple[Tensor, ...]:
        ctx.settings = (function, length, dim)
        ctx.save_for_backward(new)
        joined: list[Tensor] = []
        with crew.bar(new.shape[-2], "point") as bar:
            for first in range(0, new.shape[-2], length):
                results = function(new.detach()[..., first : first + length, :])
                joined = joined or [_with_length(result, dim, new.shape[-2]) for result in results]
                for whole, result in zip(joined, results, strict=True):
                    whole.narrow(dim, first, result.shape[dim]).copy_(result)
                bar.update(results[0].shape[dim])
        return tuple(joined)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        function, length, dim = ctx.settings
        (new,) = ctx.saved_tensors
        slopes = torch.zeros_like(new)
        for first in range(0, new.shape[-2], length):
            points = new[..., first : first + length, :]
            weights = [weight.narrow(dim, first, points.shape[-2]) for weight in upstream]
            slopes[..., first : first + length, :] = _slope(function, points, weights)
        return None, slopes, None, None, None


def _with_length(like: Tensor, dim: int, length: int) -> Tensor:
    shape = list(like.shape)
    shape[dim] = length
    return like.new_empty(shape)


def _slope(function: OfPoints, points: Tensor, weights: Sequence[Tensor]) -> Tensor:
    """The gradient at these points of the function's weighted results, with a graph if backward was asked for one."""
    keeps_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        if not keeps_graph:
            points = points.detach().requires_grad_()
        pairs = [pair for pair in zip(function(points), weights, strict=True) if pair[0].requires_grad]
    if not pairs:
        return torch.zeros_like(points)
    results, used = zip(*pairs, strict=True)
    return torch.autograd.grad(results, points, used, create_graph=keeps_graph, materialize_grads=True)[0]
