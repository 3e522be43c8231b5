"""The log evidence plus the log priors, as a function of an optimiser's coordinates."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torchlt.gp._data import Data
from torchlt.gp._fitting.coordinates import Coordinates
from torchlt.gp._fitting.guide import Guide
from torchlt.gp._fitting.priors import Priors
from torchlt.gp._inference.base import NUDGE, Inference, Problem

if TYPE_CHECKING:
    from torchlt.gp._model import Model

_MOST_FOR_CURVATURE = 80  # coordinates; each costs a pass over the kernel
_DAMPING = 0.1  # makes the step in a flat direction about as long as its slope


class Objective:
    def __init__(self, model: "Model", guide: Guide, bar: Any) -> None:
        self.model, self.guide, self.bar = model, guide, bar
        self.coordinates = Coordinates(model, model.batch_shape, guide.units)
        self.priors = Priors(model, self.coordinates, model.x.device)

    def evaluate(self, method: Inference, data: Data, point: Tensor) -> tuple[Tensor, Tensor]:
        """The value and the gradient for each problem."""
        rates = self.coordinates.write(point)
        values = self._by_problem(method.log_evidence(self.model._problem(data), strict=False))
        for log_prior in self.guide.log_priors:
            values = values + self._by_problem(log_prior())
        values = values + self.priors.log_density()
        self.bar.update()
        return values.detach(), self.coordinates.gradient(values.sum()) * rates

    @torch.no_grad()
    def curvature(self, method: Inference, data: Data, point: Tensor) -> Tensor | None:
        """Roughly minus the Hessian, for the problems that were last evaluated at this point."""
        count = point.shape[1]
        if count > _MOST_FOR_CURVATURE:
            return None
        steps = NUDGE * torch.eye(count, dtype=point.dtype, device=point.device)
        moves_kernel = self.coordinates.belong_to(self.model.kernel)

        def nudge(coordinate: int) -> tuple[Problem, bool]:
            self.coordinates.place(point + steps[coordinate])
            return self.model._problem(data), moves_kernel[coordinate]

        self.coordinates.place(point)
        matrix = method.information(self.model._problem(data), nudge, count)
        if matrix is None:
            return None
        matrix = matrix.reshape(self.coordinates.problems, -1, count, count).sum(1).nan_to_num(0.0, 0.0, 0.0)
        stiffness = self.coordinates.spread_out(self.guide.stiffness)
        return matrix + torch.diag_embed(stiffness + _DAMPING + 1e-9 * matrix.diagonal(dim1=1, dim2=2))

    def _by_problem(self, values: Tensor) -> Tensor:
        return values.reshape(self.coordinates.problems, -1).sum(1)
