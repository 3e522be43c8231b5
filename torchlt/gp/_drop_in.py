"""Exact training and prediction for models written in gpytorch."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import gpytorch
import torch
from gpytorch.lazy import LazyEvaluatedKernelTensor
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, GaussianLikelihood
from torch import Tensor

from torchlt._core.inputs import TensorLike, require_finite
from torchlt._evaluation.modes import evaluating
from torchlt.gp import _chunks
from torchlt.gp._conditioning import condition
from torchlt.gp._data import read_inputs
from torchlt.gp._inference import dense
from torchlt.gp._kernels.covariance import can_be_tiled
from torchlt.gp._kernels.stationary import covariance_of
from torchlt.gp._prediction import Prediction


class ExactMarginalLogLikelihood(gpytorch.mlls.ExactMarginalLogLikelihood):
    """gpytorch's class of this name with Cholesky forced: the same value, per point, with priors and added loss terms.

    It works in float64 whatever the model's dtype. A model that is more than a kernel plus diagonal noise (multitask,
    inducing points) goes through gpytorch's own code, with its approximations switched off.
    """

    def forward(self, function_dist: Any, target: Tensor, *params: Any, **kwargs: Any) -> Tensor:
        masks = gpytorch.settings.observation_nan_policy.value() != "ignore"
        if not masks:
            require_finite(target.detach(), "target", -len(function_dist.event_shape))
        if target.shape[-len(function_dist.event_shape) :] != function_dist.event_shape:
            raise ValueError(
                f"target of shape {tuple(target.shape)} does not end in the model's {tuple(function_dist.event_shape)}"
            )
        lazy = None if masks else _plain_kernel(function_dist, self.likelihood)
        if lazy is None:
            with _exactly():
                return super().forward(function_dist, target, *params, **kwargs)  # type: ignore[no-any-return]
        mean = function_dist.mean
        noise = self.likelihood._shaped_noise_covar(mean.shape, *params, **kwargs).diagonal(dim1=-2, dim2=-1)
        residuals = (target.double() - mean.double())[..., None]
        value = dense.log_density(covariance_of(lazy.kernel, lazy.x1.double()), noise.double(), residuals)[0]
        total: Tensor = self._add_other_terms(value.to(mean.dtype).clone(), params)
        return total / target.shape[-1]


def predict(model: gpytorch.models.ExactGP, x: TensorLike | tuple[Tensor, ...]) -> Prediction:
    """Exact predictions from a gpytorch ``ExactGP`` at its present hyperparameters, in float64.

    Pass a tuple for a model with several inputs. The result carries no gradients.
    """
    if not isinstance(model, gpytorch.models.ExactGP) or model.train_inputs is None or model.train_targets is None:
        raise TypeError(f"model must be a gpytorch ExactGP with training data, got {type(model).__name__}")
    joined, n = [], model.train_inputs[0].shape[-2]
    for old, given in zip(model.train_inputs, x if isinstance(x, tuple) else (x,), strict=True):
        new = read_inputs(given, old.shape[-1]).to(old)
        batch = torch.broadcast_shapes(old.shape[:-2], new.shape[:-2])
        joined.append(torch.cat([part.expand(*batch, -1, -1) for part in (old, new)], -2))
    with torch.no_grad(), evaluating(model), _exactly():
        joint, targets = model.forward(*joined), model.train_targets.double()
        require_finite(targets, "the model's train_targets")
        mean, shape = joint.mean.double(), model.train_targets.shape
        noise = model.likelihood._shaped_noise_covar(shape, *(() if joint.event_shape[1:] else model.train_inputs))
        if (lazy := _plain_kernel(joint, model.likelihood)) is None:
            return _densely(joint, noise.to_dense().double(), targets, model.likelihood)
        points, residuals = lazy.x1.double(), (targets - mean[..., :n])[..., None]
        covariance = covariance_of(lazy.kernel, points[..., :n, :])
        state = dense.gaussian_posterior(covariance, noise.diagonal(dim1=-2, dim2=-1).double(), residuals)

        def moments(part: Tensor) -> tuple[Tensor, Tensor]:
            shift, variance = state.moments(part, full=False)
            return shift[..., 0], variance

        shift, variance = _chunks.in_chunks(moments, points[..., n:, :], 16 * residuals.numel(), -1)
        return Prediction(mean[..., n:] + shift, variance, _new_noise(model.likelihood, shift))


def _densely(joint: Any, noise: Tensor, targets: Tensor, likelihood: Any) -> Prediction:
    """Condition the whole joint covariance. For several tasks its rows go point by point."""
    tasks = joint.event_shape[1:]
    if tasks and not joint._interleaved:
        raise ValueError("gp.predict needs a multitask model's covariance interleaved, which is gpytorch's default")
    mean, seen = (values.flatten(-1 - len(tasks)) for values in (joint.mean.double(), targets))
    matrix, size = joint.lazy_covariance_matrix.to_dense().double().clone(), seen.shape[-1]
    matrix[..., :size, :size] += noise
    centre, covariance = condition(mean, matrix, range(size), seen)
    centre, variance = (
        v.unflatten(-1, (-1, *tasks)) for v in (centre, covariance.diagonal(dim1=-2, dim2=-1).clamp(min=0))
    )
    return Prediction(centre, variance, _new_noise(likelihood, centre))


def _new_noise(likelihood: Any, mean: Tensor) -> Tensor | None:
    if type(likelihood) not in (GaussianLikelihood, gpytorch.likelihoods.MultitaskGaussianLikelihood):
        return None
    noise: Tensor = likelihood._shaped_noise_covar(mean.shape).diagonal(dim1=-2, dim2=-1)
    return noise.double().reshape(mean.shape)


def _plain_kernel(distribution: Any, likelihood: Any) -> LazyEvaluatedKernelTensor | None:
    """The distribution's unevaluated kernel, if that and diagonal noise are all that the model has."""
    if type(distribution) is not gpytorch.distributions.MultivariateNormal:
        return None
    lazy = distribution.lazy_covariance_matrix
    plain = (
        type(likelihood) in (GaussianLikelihood, FixedNoiseGaussianLikelihood)
        and type(lazy) is LazyEvaluatedKernelTensor
        and not (lazy.last_dim_is_batch or lazy.params)
        and lazy.x1 is lazy.x2
        and lazy.shape[-1] == lazy.x1.shape[-2]
        and can_be_tiled(lazy.kernel, lazy.x1.double())
    )
    return lazy if plain else None


@contextmanager
def _exactly() -> Iterator[None]:
    with gpytorch.settings.max_cholesky_size(sys.maxsize), gpytorch.settings.fast_computations(False, False, False):
        yield
