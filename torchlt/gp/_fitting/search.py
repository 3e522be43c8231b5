"""Maximising a model's evidence: several starts on a small subset, then the best of them on larger ones."""

import copy
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torchlt._core.progress import progress_bar
from torchlt._geometry.bits import lexicographic_order
from torchlt._optimise.lbfgs import Optimum, maximise
from torchlt.gp._data import Data
from torchlt.gp._fitting.coordinates import Coordinates
from torchlt.gp._kernels.stationary import stationary_base

if TYPE_CHECKING:
    from torchlt.gp._model import Model

_MOST_FOR_CURVATURE = 80  # coordinates; each costs a pass over the kernel
_PULLED_BACK = 3.5


def fit(model: "Model[Any]", most: int, progress: bool) -> tuple[Tensor, int, int]:
    """Set the best hyperparameters found. Gives convergence, and the evaluations on all the data and on subsets."""
    data = model._data().detached()
    _place_priors(model)
    coordinates = Coordinates(model, model.batch_shape, model._units())
    if not coordinates.parameters:
        return torch.ones(model.batch_shape, dtype=torch.bool, device=data.x.device), 0, 0
    starts = torch.stack([coordinates.read(values) for values in model._starts()])
    bounds = coordinates.bounds(starts, model._floors(), model._ceilings())
    ceiling = starts.amax(0) + coordinates.mark(model._lengthscales(), _PULLED_BACK, torch.inf)
    starts = _distinct(starts)

    stages = _stages(data, model._smallest_subset)
    counts: list[int] = []
    with progress_bar(None, "evaluation", progress) as bar:
        for part in stages:
            if counts:  # a lengthscale that a subset sent far out would have no gradient to come back on
                starts = starts.minimum(ceiling)
            tolerance = max(1e-5, 5e-6 * data.n) if part is data else 0.02
            optima = [_climb(model, coordinates, part, start, bounds, tolerance, most, bar) for start in starts]
            # A later start must be clearly better, so that rounding does not decide between equals.
            values = torch.stack([optimum.value - 2 * tolerance * number for number, optimum in enumerate(optima)])
            best, each = (
                values.nan_to_num(-torch.inf).argmax(0),
                torch.arange(coordinates.problems, device=values.device),
            )
            starts = torch.stack([optimum.point for optimum in optima])[best, each][None]
            counts.append(sum(optimum.evaluations for optimum in optima))
    coordinates.write(starts[0])
    converged = torch.stack([optimum.converged for optimum in optima])[best, each]
    return converged.expand(model.batch_shape.numel()).reshape(model.batch_shape), counts[-1], sum(counts[:-1])


def _distinct(starts: Tensor) -> Tensor:
    """One of each, in order. Starts that repeat for some problems only do no harm."""
    alike = torch.isclose(starts[:, None], starts, 0, 1e-9).flatten(2).all(2)
    return starts[~alike.tril(-1).any(1)]


def _climb(
    model: "Model[Any]",
    coordinates: Coordinates,
    data: Data,
    start: Tensor,
    bounds: tuple[Tensor, Tensor],
    tolerance: float,
    most: int,
    bar: Any,
) -> Optimum:
    def evaluate(point: Tensor) -> tuple[Tensor, Tensor]:
        rates = coordinates.write(point)
        values = (
            (model._log_evidence(data, strict=False) + model._own_log_prior()).reshape(coordinates.problems, -1).sum(1)
        )
        for root in (model.kernel, model.mean):
            for _, module, prior, closure, _ in root.named_priors():
                values = values + _log_prior(prior, closure(module), coordinates.problems)
        bar.update()
        return values.detach(), coordinates.gradient(values.sum()) * rates

    def curvature(point: Tensor) -> Tensor | None:
        if point.shape[1] > _MOST_FOR_CURVATURE:
            return None
        matrix = model._information(data, point, coordinates)
        if matrix is None:
            return None
        matrix = matrix.reshape(coordinates.problems, -1, *matrix.shape[-2:]).sum(1).nan_to_num(0.0, 0.0, 0.0)
        # Damping makes the step in a flat direction about as long as its slope.
        return matrix + torch.diag_embed(0.1 + 1e-9 * matrix.diagonal(dim1=1, dim2=2))

    # For other kernels each coordinate costs a pass over the kernel, which is more than fresh curvature saves.
    renews = model._renews_curvature and stationary_base(model.kernel) is not None
    return maximise(evaluate, curvature, start, bounds, tolerance, most, renews)


def _place_priors(model: Any) -> None:
    """A uniform prior's bounds are no buffers, so they do not move with the model."""
    for prior in (module for module in model.modules() if isinstance(module, torch.distributions.Uniform)):
        prior.low, prior.high = prior.low.to(model.x.device), prior.high.to(model.x.device)


def _log_prior(prior: Any, value: Tensor, problems: int) -> Tensor:
    """A value outside the prior's support is a point to avoid, not an error."""
    twin = copy.copy(prior)
    twin._validate_args = False
    terms: Tensor = twin.log_prob(value)
    return terms.reshape(problems, -1).sum(1) if terms.numel() % problems == 0 else terms.sum() / problems


def _stages(data: Data, smallest: int) -> list[Data]:
    """Every fourth row by target, every sixteenth and so on, smallest first. Units and row order change nothing."""
    if data.n < 2.5 * smallest:
        return [data]
    x = data.x - data.x.mean(-2, keepdim=True)
    weights = torch.arange(2, x.shape[-1] + 2, dtype=x.dtype, device=x.device).sqrt()
    mixed = (x / x.abs().amax(-2, keepdim=True).clamp(min=1e-300)) @ weights
    order = lexicographic_order(torch.stack(torch.broadcast_tensors(data.y[..., 0], mixed)))
    sizes = [data.n]
    while sizes[0] >= 2.5 * smallest:
        sizes.insert(0, max(smallest, sizes[0] // 4))
    picks = (((torch.arange(size, device=x.device) + 0.5) * (data.n / size)).long() for size in sizes[:-1])
    return [*(data.rows(order[..., pick]) for pick in picks), data]
