"""Maximising a model's evidence: several starts on a small subset, then the best of them on larger ones."""

from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from torchlt._core.progress import progress_bar
from torchlt._core.random import derive_seed
from torchlt._optimise.lbfgs import Optimum, maximise
from torchlt.gp._data import Data
from torchlt.gp._fitting.objective import Objective
from torchlt.gp._fitting.starts import starts_for
from torchlt.gp._fitting.subsets import growing_subsets
from torchlt.gp._kernels.stationary import has_closed_form

if TYPE_CHECKING:
    from torchlt.gp._model import Model

_PULLED_BACK = 3.5  # how far above its starts a log lengthscale may stay when a larger subset takes over
_ROW_TOLERANCE, _LEAST_TOLERANCE, _SUBSET_TOLERANCE = 5e-6, 1e-5, 0.02  # in nats
_SCATTER = 1.5  # the standard deviation of a random start about the data's scale, mostly in logarithms


class Effort(NamedTuple):
    max_evaluations: int
    restarts: int
    seed: int
    progress: bool


def fit(model: "Model", effort: Effort) -> tuple[Tensor, int, int]:
    """Set the best hyperparameters found. Gives convergence, and the evaluations on all the data and on subsets."""
    if not any(parameter.requires_grad for parameter in model.parameters()):
        return torch.ones(model.batch_shape, dtype=torch.bool, device=model.x.device), 0, 0
    data = model._data().detached()
    with progress_bar(None, "evaluation", effort.progress) as bar:
        objective = Objective(model, model._guide(data), bar)
        points, bounds = _starts_and_bounds(objective, data, effort)
        ceiling = points.amax(0) + objective.coordinates.mark(_lengthscales(model), _PULLED_BACK, torch.inf)
        counts: list[int] = []
        for part in growing_subsets(data, model._smallest_subset):
            if counts:  # a lengthscale that a subset sent far out would have no gradient to come back on
                points = points.minimum(ceiling)
            tolerance = max(_LEAST_TOLERANCE, _ROW_TOLERANCE * data.n) if part is data else _SUBSET_TOLERANCE
            optima = [_climb(objective, part, point, bounds, tolerance, effort) for point in points]
            best = _best_of(optima, tolerance)
            points = best.point[None]
            counts.append(best.evaluations)
    objective.coordinates.place(best.point)
    converged = best.converged.expand(model.batch_shape.numel()).reshape(model.batch_shape)
    return converged, counts[-1], sum(counts[:-1])


def _starts_and_bounds(objective: Objective, data: Data, effort: Effort) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """Points (starts, problems, coordinates) at which no prior is zero, and the box to stay in."""
    kernel, guide, coordinates = objective.model.kernel, objective.guide, objective.coordinates
    points = torch.stack([coordinates.read(values) for values in starts_for(kernel, data.x, guide)])
    if effort.restarts:
        generator = torch.Generator().manual_seed(derive_seed(effort.seed, "restarts"))
        scatter = torch.randn(effort.restarts, 1, points.shape[-1], generator=generator, device="cpu")
        points = torch.cat([points, points[1] + _SCATTER * scatter.to(points)])
    points = _distinct(points)

    allowed = [point for point in map(objective.priors.into_support, points) if point is not None]
    if not allowed:
        raise objective.priors.refuse(points[0])
    points = torch.stack(allowed)
    return points, objective.priors.narrowed(coordinates.bounds(points, guide.floors, guide.ceilings), points[0])


def _climb(
    objective: Objective, data: Data, start: Tensor, bounds: tuple[Tensor, Tensor], tolerance: float, effort: Effort
) -> Optimum:
    with torch.no_grad():
        problem = objective.model._problem(data)
    method = objective.model._method(problem)
    # For other kernels each coordinate costs a pass over the kernel, which is more than fresh curvature saves.
    renews = method.renews_curvature and has_closed_form(problem.kernel, problem.x)
    evaluate = partial(objective.evaluate, method, data)
    curvature = partial(objective.curvature, method, data)
    return maximise(evaluate, curvature, start, bounds, tolerance, effort.max_evaluations, renews)


def _best_of(optima: list[Optimum], tolerance: float) -> Optimum:
    """For each problem. A later start must be clearly better, so that rounding does not decide between equals."""
    values = torch.stack([optimum.value - 2 * tolerance * number for number, optimum in enumerate(optima)])
    best = values.nan_to_num(-torch.inf).argmax(0), torch.arange(values.shape[1], device=values.device)
    return Optimum(
        torch.stack([optimum.point for optimum in optima])[best],
        values[best],
        torch.stack([optimum.converged for optimum in optima])[best],
        sum(optimum.evaluations for optimum in optima),
    )


def _distinct(points: Tensor) -> Tensor:
    """One of each, in order. Starts that repeat for some problems only do no harm."""
    alike = torch.isclose(points[:, None], points, 0, 1e-9).flatten(2).all(2)
    return points[~alike.tril(-1).any(1)]


def _lengthscales(model: "Model") -> set[Tensor]:
    return {part.raw_lengthscale for part in model.kernel.modules() if getattr(part, "has_lengthscale", False)}
