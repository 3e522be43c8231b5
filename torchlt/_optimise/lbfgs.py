"""Quasi-Newton maximisation of a batch of independent problems, each with its own steps."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

_MEMORY = 24
_STALE = 1.5
_LONGEST_STEP = 2.0
"""In any one coordinate. They are mostly logarithms, and far out the evidence is flat: there is no way back."""


class Optimum(NamedTuple):
    point: Tensor
    value: Tensor
    converged: Tensor
    evaluations: int
    gain: Tensor
    """Over the start."""


def maximise(
    evaluate: Callable[[Tensor], tuple[Tensor, Tensor]],
    curvature: Callable[[Tensor], Tensor | None],
    start: Tensor,
    bounds: tuple[Tensor, Tensor],
    tolerance: float,
    most: int,
    renews: bool,
) -> Optimum:
    """L-BFGS on points (problems, coordinates), starting from ``curvature`` where that gives a matrix, and with
    ``renews`` taking it afresh for each problem that has moved far.

    ``evaluate`` gives values and gradients, with NaN for a point to avoid. A problem has converged when the gain that
    it has just made and the one that it expects are both under ``tolerance``.
    """
    point = start.clamp(*bounds)
    value, slope = evaluate(point)
    first_value = value
    model, anchor = _Model(curvature(point), value), point
    renews = renews and model.curvature is not None
    active, converged = value.isfinite() & slope.isfinite().all(1), torch.zeros_like(value, dtype=torch.bool)
    length, gain, evaluations = torch.ones_like(value), torch.full_like(value, torch.inf), 1
    direction, fresh, retried = torch.zeros_like(point), active.clone(), torch.zeros_like(active)
    while True:
        free = ~(((point <= bounds[0]) & (slope < 0)) | ((point >= bounds[1]) & (slope > 0)))
        direction = torch.where(fresh[:, None], model.direction(slope, free), direction)
        expected = torch.linalg.vecdot(direction, slope)
        converged |= active & (expected < tolerance) & ((gain < tolerance) | (expected < 1e-3 * tolerance))
        active &= ~converged

        length = length.minimum(_LONGEST_STEP / direction.abs().amax(1))
        step = torch.where(active[:, None], (point + length[:, None] * direction).clamp(*bounds) - point, 0.0)
        trial = point + step
        far = (trial - anchor).abs().amax(1) > _STALE
        # All that the loop must know from a card, in one wait.
        any_active, any_far = torch.stack([active, far]).any(1).tolist()
        if evaluations >= most or not any_active:
            return Optimum(point, value, converged, evaluations, value - first_value)

        new_value, new_slope = evaluate(trial)
        evaluations += 1
        rise, still_rising = torch.linalg.vecdot(step, slope), torch.linalg.vecdot(step, new_slope)
        fresh = active & (new_value - value > 1e-4 * rise.clamp(min=0)) & new_value.isfinite() & still_rising.isfinite()
        model.learn(step, slope - new_slope, fresh)
        gain = torch.where(fresh, new_value - value, 0.0)
        point, slope = point + step * fresh[:, None], torch.where(fresh[:, None], new_slope, slope)
        value = torch.where(fresh, new_value, value)
        if renews and any_far and (stale := far & fresh).any():
            model.renew(curvature(point), stale)
            anchor = torch.where(stale[:, None], point, anchor)
        # Go further while the slope holds up, and back off after a failure.
        length = torch.where(fresh, torch.where(still_rising > 0.7 * rise, 2 * length.clamp(min=1), 1.0), length / 4)

        # Where no step gains, forget the history once. After that, what is left is the evidence's rounding error.
        stuck = active & ~fresh & (length * expected < tolerance / 10)
        converged |= stuck & retried & new_value.isfinite()
        active, retried = active & ~(stuck & retried), (retried | stuck) & (gain < tolerance)
        model.forget(stuck)
        fresh, length = fresh | stuck, length.masked_fill(stuck, 1.0)


class _Model:
    """The inverse curvature: a starting matrix or scale, corrected by recent steps."""

    def __init__(self, curvature: Tensor | None, value: Tensor) -> None:
        self.curvature = curvature
        self.scale: Tensor | None = None
        self.history: list[tuple[Tensor, Tensor]] = []
        self.weights = value.new_zeros(0, len(value), 1)
        """For each step in the history and each problem; 0 where the step is not to be used."""

    def learn(self, step: Tensor, change: Tensor, accepted: Tensor) -> None:
        agreement = torch.linalg.vecdot(step, change)[:, None]
        usable = accepted[:, None] & (agreement > 1e-8 * (step.norm(dim=1) * change.norm(dim=1))[:, None])
        change = torch.where(usable, change, 0.0)
        self.history = [*self.history[1 - _MEMORY :], (step, change)]
        self.weights = torch.cat([self.weights[1 - _MEMORY :], torch.where(usable, 1 / agreement, 0.0)[None]])
        self.scale = torch.where(
            usable, agreement / change.square().sum(1, keepdim=True), 0.0 if self.scale is None else self.scale
        )

    def renew(self, curvature: Tensor | None, problems: Tensor) -> None:
        assert curvature is not None and self.curvature is not None
        self.curvature = torch.where(problems[:, None, None], curvature, self.curvature)
        self.forget(problems)

    def forget(self, problems: Tensor) -> None:
        self.weights.masked_fill_(problems[:, None], 0.0)

    def direction(self, slope: Tensor, free: Tensor) -> Tensor:
        direction, shares = slope * free, []
        history = list(zip(self.history, self.weights.unbind(), strict=True))
        for (step, change), weight in reversed(history):
            shares.append(weight * (step * direction).sum(1, keepdim=True))
            direction = direction - shares[-1] * change
        if self.curvature is None:
            first = 1 / (slope * free).abs().amax(1, keepdim=True).clamp(min=1e-12)
            direction = direction * (first if self.scale is None else torch.where(self.scale > 0, self.scale, first))
        else:
            matrix = self.curvature * (free[:, :, None] & free[:, None, :]) + torch.diag_embed((~free).to(slope.dtype))
            direction = torch.linalg.solve_ex(matrix, direction * free).result
        for ((step, change), weight), share in zip(history, reversed(shares), strict=True):
            direction = direction + (share - weight * (change * direction).sum(1, keepdim=True)) * step
        return (direction * free).nan_to_num(0.0, 0.0, 0.0)
