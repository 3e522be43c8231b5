"""A BoTorch posterior that computes only what its reader asks for."""

from functools import cached_property

import torch
from botorch.posteriors import GPyTorchPosterior
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from linear_operator.operators import BlockDiagLinearOperator, DenseLinearOperator, TriangularLinearOperator
from torch import Tensor

from torchlt.botorch._latent import Latent


class Posterior(GPyTorchPosterior):
    """Analytic acquisition functions read the marginals alone, often of too many points for a joint covariance.

    Args:
        latent: The function.
        x: The points, (..., m, dim).
        noise: Variances to add, (..., m, outputs), or ``None``.
        shape: That of the mean.
        like: Results take its device and, if it is a floating one, its dtype.
    """

    def __init__(self, latent: Latent, x: Tensor, noise: Tensor | None, shape: torch.Size, like: Tensor) -> None:
        self._latent = latent
        self._x = x
        self._noise = noise
        self._shape = shape
        self._tracks_gradients = torch.is_grad_enabled()
        # The parent reads these from a distribution, which does not exist yet.
        self._is_mt = shape[-1] > 1
        self._device = like.device
        self._dtype = like.dtype if like.is_floating_point() else x.dtype

    @property
    def mean(self) -> Tensor:
        return self._marginals[0]

    @property
    def variance(self) -> Tensor:
        return self._marginals[1]

    @cached_property
    def distribution(self) -> MultivariateNormal:
        with torch.set_grad_enabled(self._tracks_gradients):
            mean, covariance = self._latent.joint(self._x)
            if self._noise is not None:
                covariance = covariance + torch.diag_embed(self._noise.mT)
            *batch_shape, m, outputs = self._shape
            mean = self._converted(mean).expand(self._shape).contiguous()
            lower = self._converted(self._latent.root(self._x, covariance))
            if outputs == 1:
                return MultivariateNormal(mean[..., 0], _product_of(lower[..., 0, :, :], (*batch_shape, m, m)))
            blocks = BlockDiagLinearOperator(_product_of(lower, (*batch_shape, outputs, m, m)))
            return MultitaskMultivariateNormal(mean, blocks, interleaved=False)

    @cached_property
    def _marginals(self) -> tuple[Tensor, Tensor]:
        with torch.set_grad_enabled(self._tracks_gradients):
            mean, variance = self._latent.marginals(self._x)
            if self._noise is not None:
                variance = variance + self._noise
            variance = self._converted(variance).clamp(min=torch.finfo(self._dtype).tiny)  # readers divide by it
            return self._converted(mean).expand(self._shape).contiguous(), variance.expand(self._shape).contiguous()

    def _converted(self, values: Tensor) -> Tensor:
        return values.to(self._device, self._dtype)


class _Factored(DenseLinearOperator):
    """A covariance that may know its Cholesky factor. A ``CholLinearOperator`` is slow to give the rows that noisy
    expected improvement asks for. Slices and other derived operators are of this class too, and have no factor."""

    lower: Tensor | None = None

    def _cholesky(self, upper: bool = False) -> TriangularLinearOperator:
        if self.lower is None or upper:
            return super()._cholesky(upper=upper)
        return TriangularLinearOperator(self.lower)


def _product_of(lower: Tensor, shape: tuple[int, ...]) -> _Factored:
    covariance = _Factored((lower @ lower.mT).expand(shape))
    covariance.lower = lower.expand(shape)
    return covariance
