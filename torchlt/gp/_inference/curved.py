"""The posterior when each point's likelihood is replaced by a Gaussian term."""

import torch
from torch import Tensor

from torchlt.gp import _chunks
from torchlt.gp._inference.base import Moments, Problem
from torchlt.gp._inference.conditioned import Conditioned
from torchlt.gp._inference.curvature import Curvature, point_by_point
from torchlt.gp._kernels.covariance import Covariance


class Curved(Conditioned):
    def __init__(self, covariance: Covariance, problem: Problem, curvature: Curvature, alpha: Tensor) -> None:
        self.covariance, self.problem, self.curvature, self.alpha = covariance, problem, curvature, alpha
        self.couples_outputs = alpha.shape[-1] > 1
        self.jitter = alpha.new_zeros(alpha.shape[:-2])
        self.point_bytes = 32 * alpha.shape[-2:].numel()

    def lost(self, cross: Tensor, full: bool) -> Tensor:
        return self.curvature.lost(cross, full)

    def precision_times(self, values: Tensor) -> Tensor:
        return self.curvature.times_each(values)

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

    def at_training_points(self) -> Moments:
        def at(points: Tensor) -> tuple[Tensor, ...]:
            return flattened(self.marginals(points))

        return unflattened(*_chunks.in_chunks(at, self.problem.x, 32 * self.alpha.numel(), -2))


def flattened(moments: Moments) -> tuple[Tensor, ...]:
    """As tensors of shape (..., m, k)."""
    return moments[:2] if moments.coupling is None else (*moments[:2], moments.coupling.flatten(-2))


def unflattened(shift: Tensor, variance: Tensor, coupling: Tensor | None = None) -> Moments:
    return Moments(shift, variance, None if coupling is None else coupling.unflatten(-1, (shift.shape[-1], -1)))


def without_own_terms(moments: Moments, weights: Tensor, alpha: Tensor) -> Moments:
    """From the posterior at the training points, what is left when each one's own Gaussian term is divided out."""
    if moments.coupling is None:
        variance = moments.variance / (1 - weights * moments.variance).clamp(min=1e-300)
        return Moments(moments.shift - variance * alpha, variance)
    shares = weights / weights.sum(-1, keepdim=True)
    curvature = torch.diag_embed(weights) - weights[..., None] * shares[..., None, :]
    identity = torch.eye(weights.shape[-1], device=weights.device)
    coupling = torch.linalg.solve(identity - moments.coupling @ curvature, moments.coupling)
    shift = moments.shift - (coupling @ alpha[..., None])[..., 0]
    coupling = (coupling + coupling.mT) / 2
    return Moments(shift, coupling.diagonal(dim1=-2, dim2=-1), coupling)
