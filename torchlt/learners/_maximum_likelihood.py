"""Linear models by maximum likelihood, for all trials at once."""

import warnings
from functools import partial

import torch
from torch import Tensor

from torchlt._core.inputs import as_integer, as_positive
from torchlt._evaluation.predictors import Predictors
from torchlt._optimise.line_search import backtrack
from torchlt.learners._base import Learner
from torchlt.learners._linear import Features, LinearPredictors, centre, check_features, design_matrix
from torchlt.likelihoods import Categorical, Likelihood
from torchlt.likelihoods.internal import LocationScale
from torchlt.losses.internal import check_likelihood

_FAR = 1e7


class LikelihoodFits(LinearPredictors):
    """Predictors of f, with ``converged`` and ``separable`` for each trial. A separable one has no finite maximum."""

    converged: Tensor
    separable: Tensor


class MaximumLikelihood(Learner):
    """Minimises Σ nll(Φw + b, y) + ridge·‖w‖²/2 by damped Newton steps, in float64. Its predictors give f.

    ``outputs`` is the length of a vector f; for `Categorical` it defaults to the largest label in the call plus one.

    >>> from torchlt.likelihoods import Poisson
    >>> MaximumLikelihood(Poisson()).fit([[[0.0], [1.0]]], [[2, 6]]).weight.exp().round(decimals=6).item()
    3.0
    """

    def __init__(
        self,
        likelihood: Likelihood,
        *,
        ridge: float = 0.0,
        intercept: bool = True,
        features: Features = None,
        outputs: int | None = None,
        max_steps: int = 500,
    ) -> None:
        self.likelihood, self.features = check_likelihood(likelihood), check_features(features)
        if any(parameter.requires_grad for parameter in likelihood.parameters()):
            raise ValueError("MaximumLikelihood fits f alone; give the likelihood a fixed scale, or scale='predicted'")
        if not likelihood.takes_vectors and outputs is not None:
            raise ValueError(f"outputs is for a likelihood whose f is a vector, got {outputs} for {likelihood!r}")
        if likelihood.takes_vectors and outputs is None and not isinstance(likelihood, Categorical | LocationScale):
            raise ValueError("pass outputs=, the length of this likelihood's f")
        self.outputs = None if outputs is None else as_integer(outputs, "outputs")
        self.ridge, self.intercept = as_positive(ridge, "ridge", or_zero=True), intercept
        self.max_steps = as_integer(max_steps, "max_steps")

    @property
    def needs_whole_blocks(self) -> bool:  # type: ignore[override]
        return isinstance(self.likelihood, Categorical) and self.outputs is None  # to count the classes

    def trial_bytes(self, x: Tensor, y: Tensor, size: int) -> int:
        width, outputs = design_matrix(x[None], self.features).shape[-1] + 1, self._outputs(y[None])
        return 8 * (size * (2 * width + 4 * outputs) * outputs + 3 * (width * outputs) ** 2)

    def fit_block(self, x: Tensor, y: Tensor, seed: int) -> Predictors:
        return self.fit_first(x, y, seed, len(x))

    def fit_first(self, x: Tensor, y: Tensor, seed: int, count: int) -> Predictors:
        self.likelihood.check_target(y)
        y = (y[..., 0] if y.shape[2:] == (1,) else y).detach().double()
        outputs = self._outputs(y)
        design = design_matrix(x[:count].detach(), self.features)
        if self.intercept:
            design, offset = centre(design)
        scale = design.square().mean(1, keepdim=True).sqrt()
        scale = torch.where(scale > 0, scale, 1.0)
        ones = design.new_ones(*design.shape[:2], int(self.intercept))
        penalty = torch.cat([self.ridge / scale.square(), 0 * ones[:, :1]], 2).mT
        weights, converged, separable = self._newton(torch.cat([design / scale, ones], 2), y[:count], penalty, outputs)

        weight = weights[:, : design.shape[2]] / scale.mT
        bias = weights[:, -1] - (offset @ weight)[:, 0] if self.intercept else torch.zeros_like(weights[:, 0])
        shape = torch.Size(weights.shape[2:] if self.likelihood.takes_vectors else ())
        fits = LikelihoodFits(weight, bias, self.features, shape)
        fits.converged, fits.separable, fits.diverged = converged, separable, ~converged
        if separable.any():
            warnings.warn(
                "some samples are separable, and have no finite maximum likelihood; a ridge gives one", stacklevel=3
            )
        if not (converged | separable).all():
            warnings.warn("some fits did not converge; see .converged", stacklevel=3)
        return fits

    def _outputs(self, y: Tensor) -> int:
        if self.outputs or not self.likelihood.takes_vectors:
            return self.outputs or 1
        if isinstance(self.likelihood, LocationScale):
            return 2
        return y.shape[2] if y.shape[2:] > (1,) else max(2, int(y.max()) + 1)

    @torch.no_grad()
    def _newton(self, design: Tensor, y: Tensor, penalty: Tensor, outputs: int) -> tuple[Tensor, Tensor, Tensor]:
        """Weights (trials, p, outputs), convergence and separation. Trials drop out as they finish."""
        trials, n, width = design.shape
        vectors = self.likelihood.takes_vectors
        if y.ndim > 2 and not vectors:
            raise ValueError(
                f"MaximumLikelihood takes one target for each example, got samples of shape {tuple(y.shape[1:])}"
            )

        def objective(f: Tensor, weights: Tensor) -> Tensor:
            return (
                self.likelihood.nll(f if vectors else f[..., 0], y).sum(1)
                + (penalty * weights.square()).sum((1, 2)) / 2
            )

        def along(f: Tensor, weights: Tensor, move: Tensor, step: Tensor, length: Tensor) -> Tensor:
            return objective(f + length * move, weights + length * step)

        result = design.new_zeros(trials, width, outputs)
        converged, separable = torch.zeros(2, trials, dtype=torch.bool, device=design.device)
        active, weights = torch.arange(trials, device=design.device), result.clone()
        f = design @ weights
        value = objective(f, weights)
        for _ in range(self.max_steps):
            slope, curvature = self.likelihood.newton_terms(f if vectors else f[..., 0], y)
            gradient = design.mT @ slope.view_as(f) + penalty * weights
            step = _newton_step(design, curvature.view(*f.shape, -1), penalty, gradient)
            move, expected = design @ step, -(gradient * step).sum((1, 2))
            rounding = 1e-13 * (n + value.abs())
            done = expected <= 1e-11 * n + 10 * rounding
            length, trial = backtrack(partial(along, f, weights, move, step), value, expected, rounding)
            weights, f, value = weights + length * step, f + length * move, trial
            escaping = torch.zeros_like(done)
            if self.likelihood.can_separate and (restless := done & (move.abs().amax((1, 2)) > 0.02)).any():
                # The gain has run out but f still moves. That is separation if the nll stays flat all along a ray.
                for of_f, of_weights in ((move, step), (f, weights)):
                    far = restless[:, None, None] * _FAR / of_f.abs().amax((1, 2), keepdim=True).clamp(min=0.02)
                    escaping |= restless & ((along(f, weights, of_f, of_weights, far) - value).abs() < 1e-5)
                done = done & (escaping | ~restless)
            result[active], separable[active], converged[active] = weights, escaping, done & ~escaping
            going = ~done & expected.isfinite()
            if not going.any():
                break
            if not going.all():
                active, design, y, penalty, weights, f, value = (
                    part[going] for part in (active, design, y, penalty, weights, f, value)
                )
        return result, converged, separable


def _newton_step(design: Tensor, curvature: Tensor, penalty: Tensor, gradient: Tensor) -> Tensor:
    """For curvatures (trials, n, outputs, outputs)."""
    outputs = curvature.shape[-1]
    rows = [design.mT @ (design[..., None] * curvature[:, :, None, k]).flatten(2) for k in range(outputs)]
    hessian = torch.stack(rows, 2).flatten(1, 2)
    diagonal = hessian.diagonal(dim1=1, dim2=2)
    diagonal += penalty.expand(-1, -1, outputs).flatten(1)
    # Collinear and constant columns leave directions with neither slope nor curvature.
    diagonal += 1e-13 * diagonal + (design == 0).all(1).repeat_interleave(outputs, 1) + 1e-300
    step: Tensor = torch.linalg.solve_ex(hessian, -gradient.flatten(1)).result
    return step.view_as(gradient)
