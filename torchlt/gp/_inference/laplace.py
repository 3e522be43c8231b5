"""The Laplace approximation to the evidence, with its exact gradient."""

import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torchlt import linalg
from torchlt._core.autograd import refuse_second_derivative
from torchlt.gp import _chunks
from torchlt.gp._inference import dense
from torchlt.gp._inference.base import Inference, Moments, Nudge, Problem
from torchlt.gp._inference.conditioned import Conditioned
from torchlt.gp._inference.curvature import point_by_point
from torchlt.gp._inference.mode import Labels, find_mode
from torchlt.gp._kernels.covariance import Covariance
from torchlt.gp._kernels.stationary import covariance_of


class Laplace(Inference):
    """A Gaussian at the posterior's mode, with the curvature there."""

    renews_curvature = False

    def __init__(self) -> None:
        self.last_mode: Tensor | None = None

    def require_room(self, problem: Problem) -> None:
        outputs = problem.mean.shape[-1]
        matrices = 2 if outputs == 1 else 2 * outputs + 4
        dense.require_matrices(matrices * problem.batch_shape.numel(), problem.n, problem.x.device)

    def log_evidence(self, problem: Problem, strict: bool = True) -> Tensor:
        covariance = covariance_of(problem.kernel, problem.x)
        found = _approximate(covariance, problem, self._guess(problem))
        value: Tensor = _LogEvidence.apply(found, problem.mean, *covariance.inputs)
        if strict:
            _check(found[0])
            return value
        self.last_mode = found[0].alpha
        return value + torch.where(found[0].converged, 0.0, torch.nan)

    def posterior(self, problem: Problem) -> "AtMode":
        posterior, _ = _approximate(covariance_of(problem.kernel, problem.x), problem, None)
        _check(posterior)
        return posterior

    def information(self, problem: Problem, nudge: Nudge, count: int) -> Tensor:
        """That of the Gaussian model which the approximation stands for."""
        posterior, _ = _approximate(covariance_of(problem.kernel, problem.x), problem, self._guess(problem))
        return posterior.information(problem, nudge, count)

    def _guess(self, problem: Problem) -> Tensor | None:
        """The last mode is a good start for the next, if it is for the same rows."""
        if self.last_mode is None or self.last_mode.shape != problem.mean.shape:
            return None
        return self.last_mode


class AtMode(Conditioned):
    def __init__(self, covariance: Covariance, problem: Problem, prior: Tensor, guess: Tensor | None) -> None:
        assert problem.likelihood is not None
        self.covariance, self.problem = covariance, problem
        self.couples_outputs = problem.likelihood.takes_vectors
        y = problem.y.detach()[..., 0].expand(*problem.batch_shape, -1)
        self.labels = Labels(y.long() if self.couples_outputs else y, problem.likelihood)
        self.mode = find_mode(prior, problem.mean.detach(), self.labels, guess)
        self.curvature = self.labels.curvature(prior, self.labels.terms(self.mode.f)[1])
        self.alpha = self.mode.a
        self.log_evidence = -self.mode.objective - self.curvature.log_determinant / 2
        self.jitter = torch.zeros_like(self.log_evidence)
        self.point_bytes = 32 * self.alpha.shape[-2:].numel()

    @property
    def converged(self) -> Tensor:
        return self.mode.converged

    def lost(self, cross: Tensor, full: bool) -> Tensor:
        return self.curvature.lost(cross, full)

    def precision_times(self, values: Tensor) -> Tensor:
        return torch.stack([self.curvature.times(column.mT).mT for column in values.unbind(-1)], -1)

    def marginals(self, new: Tensor) -> Moments:
        if not self.couples_outputs:
            return super().marginals(new)
        cross = self.covariance.cross(new)
        prior = self.covariance.prior(new, full=False)[..., None].expand(*cross.shape[:-2], -1, self.alpha.shape[-1])
        coupling = torch.diag_embed(prior) - self.lost(cross, full=False)
        return Moments(cross.mT @ self.alpha, coupling.diagonal(dim1=-2, dim2=-1), coupling)

    def joint(self, new: Tensor) -> tuple[Tensor, Tensor]:
        if not self.couples_outputs:
            return super().joint(new)
        cross = self.covariance.cross(new)
        prior = self.covariance.prior(new, full=True)[..., None].expand(*cross.shape[:-2], -1, -1, self.alpha.shape[-1])
        return cross.mT @ self.alpha, (point_by_point(prior) - self.lost(cross, full=True))[..., None, :, :]

    def left_out(self) -> Moments:
        """Each point's own term is divided out. The mode is not found again."""

        def covariances(points: Tensor) -> tuple[Tensor]:
            moments = self.marginals(points)
            return (moments.variance[..., None] if moments.coupling is None else moments.coupling,)

        (spread,) = _chunks.in_chunks(covariances, self.problem.x, 32 * self.alpha.numel(), -3)
        weights = self.labels.terms(self.mode.f)[1]
        curvature = torch.diag_embed(weights)
        if self.couples_outputs:
            curvature -= weights[..., None] * weights[..., None, :]
        spread = torch.linalg.solve(torch.eye(weights.shape[-1], device=spread.device) - spread @ curvature, spread)
        shift = self.mode.f - self.problem.mean - (spread @ self.alpha[..., None])[..., 0]
        spread = (spread + spread.mT) / 2
        return Moments(shift, spread.diagonal(dim1=-2, dim2=-1), spread if self.couples_outputs else None)


@torch.no_grad()
def _approximate(covariance: Covariance, problem: Problem, guess: Tensor | None) -> tuple[AtMode, Tensor]:
    """The approximation, and the prior covariance as a matrix."""
    prior = dense.whole_matrix(covariance, problem.batch_shape, copies=2)
    return AtMode(covariance, problem, prior, guess), prior


def _check(posterior: AtMode) -> None:
    finite, reached = torch.stack([posterior.log_evidence.isfinite().all(), posterior.converged.all()]).tolist()
    if not finite:
        raise dense.NotPositiveDefinite(
            "the Laplace approximation failed; check that the kernel is valid and its variance finite"
        )
    if not reached:
        warnings.warn("Newton's method did not reach the mode of the latent posterior; see .converged", stacklevel=5)


class _LogEvidence(torch.autograd.Function):
    """At a fixed mode the gradient to K is ½(aaᵀ − R). The mode moves by (I + K W)⁻¹ ∂K a, which changes only the
    log determinant; with u = (I + W K)⁻¹ times that term's slope, it adds u aᵀ. The gradient to the mean is a + u."""

    @staticmethod
    def forward(ctx: Any, found: tuple[AtMode, Tensor], mean: Tensor, *inputs: Tensor) -> Tensor:
        ctx.found, ctx.covariance, ctx.problem = found, found[0].covariance, found[0].problem
        ctx.save_for_backward(mean, *inputs)  # so that autograd notices if they change
        return found[0].log_evidence.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("a Gaussian process's evidence")
        covariance, _ = ctx.covariance, ctx.saved_tensors
        posterior, prior = ctx.found or _approximate(covariance, ctx.problem, None)
        ctx.found = None  # its matrices are used up
        a, curvature, labels = posterior.alpha, posterior.curvature, posterior.labels
        scale = upstream[..., None, None]
        third = None
        if not posterior.couples_outputs:
            third = labels.likelihood.derivatives(posterior.mode.f, labels.y[..., None])[2]
        slope, blocks = curvature.dismantle(third)
        u = curvature.times(prior @ slope) - slope
        left, right = torch.cat([a, u], -1) * (scale / 2), torch.cat([a + u, a], -1)

        def to_matrix() -> Iterator[tuple[slice, Tensor]]:
            for rows, block in blocks:
                linalg.subtract_product_(block.mul_(-scale / 2), -left[..., rows, :], right[..., : rows.stop, :].mT)
                yield rows, block

        return None, scale * (a + u), *covariance.gradients(to_matrix(), ctx.needs_input_grad[2:])
