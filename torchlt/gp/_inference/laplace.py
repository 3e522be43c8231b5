"""The Laplace approximation to the evidence, with its exact gradient."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchlt import linalg
from torchlt._core.autograd import refuse_second_derivative
from torchlt.gp._inference.curvature import Curvature
from torchlt.gp._inference.dense import new_matrix
from torchlt.gp._inference.mode import Labels, Mode, find_mode
from torchlt.gp._kernels.covariance import Covariance


class Laplace(NamedTuple):
    covariance: Covariance
    mode: Mode
    curvature: Curvature

    @property
    def log_evidence(self) -> Tensor:
        return -self.mode.objective - self.curvature.log_determinant / 2


@torch.no_grad()
def approximate(
    covariance: Covariance, mean: Tensor, labels: Labels, guess: Tensor | None = None
) -> tuple[Laplace, Tensor]:
    """The approximation at the mode, and the prior covariance as a matrix."""
    prior = new_matrix(covariance.batch_shape, covariance.n, mean, copies=2)
    covariance.fill_(prior)
    for rows in linalg.row_blocks(covariance.n, prior.device):
        prior[..., : rows.start, rows] = prior[..., rows, : rows.start].mT
    prior = prior.expand(*mean.shape[:-2], -1, -1)
    mode = find_mode(prior, mean, labels, guess)
    return Laplace(covariance, mode, labels.curvature(prior, labels.terms(mode.f)[1])), prior


def log_evidence(covariance: Covariance, mean: Tensor, labels: Labels, guess: Tensor | None) -> tuple[Tensor, Mode]:
    found = approximate(covariance, mean.detach(), labels, guess)
    return _LogEvidence.apply(found, covariance, labels, mean, *covariance.inputs), found[0].mode


class _LogEvidence(torch.autograd.Function):
    """At a fixed mode the gradient to K is ½(aaᵀ − R). The mode moves by (I + K W)⁻¹ ∂K a, which changes only the
    log determinant; with u = (I + W K)⁻¹ times that term's slope, it adds u aᵀ. The gradient to the mean is a + u."""

    @staticmethod
    def forward(
        ctx: Any, found: tuple[Laplace, Tensor], covariance: Covariance, labels: Labels, mean: Tensor, *inputs: Tensor
    ) -> Tensor:
        ctx.found, ctx.covariance, ctx.labels = found, covariance, labels
        ctx.save_for_backward(mean, *inputs)
        value: Tensor = found[0].log_evidence
        return value

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("a Gaussian process")
        mean, covariance, labels = ctx.saved_tensors[0], ctx.covariance, ctx.labels
        (laplace, prior), ctx.found = ctx.found or approximate(covariance, mean, labels), None
        a, curvature, scale = laplace.mode.a, laplace.curvature, upstream[..., None, None]
        third = (
            None
            if labels.likelihood.takes_vectors
            else labels.likelihood.derivatives(laplace.mode.f, labels.y[..., None])[2]
        )
        slope, blocks = curvature.dismantle(third)
        u = curvature.times(prior @ slope) - slope
        left, right = torch.cat([a, u], -1) * (scale / 2), torch.cat([a + u, a], -1)

        def to_matrix() -> Iterator[tuple[slice, Tensor]]:
            for rows, block in blocks:
                linalg.subtract_product_(block.mul_(-scale / 2), -left[..., rows, :], right[..., : rows.stop, :].mT)
                yield rows, block

        return None, None, None, scale * (a + u), *covariance.gradients(to_matrix(), ctx.needs_input_grad[4:])
