"""Exact Gaussian-process regression."""

import math
from dataclasses import dataclass
from typing import Any, Self

import gpytorch
import torch
from torch import Tensor, nn

from torchlt import linalg
from torchlt._core.inputs import TensorLike, as_positive, as_tensor, require_finite
from torchlt._core.memory import require_memory
from torchlt.gp import _chunks
from torchlt.gp._data import Data, default_kernel, positive, read_finite, read_inputs, spread, targets_for
from torchlt.gp._fitting.coordinates import Coordinates
from torchlt.gp._inference import dense
from torchlt.gp._inference.dense import Factor, Posterior
from torchlt.gp._kernels.covariance import Whole, select
from torchlt.gp._model import Model, Values, normal

_FIRST_NOISE, _LEAST_NOISE = 0.1, 1e-10  # shares of the targets' variance


@dataclass(frozen=True, eq=False)
class Prediction:
    """The latent mean and variance at some points. ``noise_variance`` is ``None`` where it is not known."""

    mean: Tensor
    variance: Tensor
    noise_variance: Tensor | None

    @property
    def observed_variance(self) -> Tensor:
        """The variance of a new observation."""
        if self.noise_variance is None:
            raise ValueError("the noise differs from point to point; add the new points' to .variance yourself")
        return self.variance + self.noise_variance

    def interval(self, level: float = 0.95, *, observed: bool = False) -> tuple[Tensor, Tensor]:
        """The central interval for the latent function or, if ``observed``, for a new observation."""
        if as_positive(level, "level") >= 1:
            raise ValueError(f"level must lie between 0 and 1, got {level}")
        deviation = (self.observed_variance if observed else self.variance).clamp(min=1e-300).sqrt()
        reach = -torch.special.ndtri(deviation.new_tensor((1 - level) / 2)) * deviation
        return self.mean - reach, self.mean + reach


class GPRegression(Model[Posterior]):
    """y = f(x) + Gaussian noise, with f a Gaussian process. Inputs are (..., n, dim), and targets (..., n) or
    (..., n, columns).

    A float ``noise_variance`` is where `fit` starts, unless ``fit_noise=False``; a vector is known and fixed.

    >>> import math
    >>> x = torch.linspace(0, 6, 30)
    >>> GPRegression(x, x.sin()).fit().predict([math.pi / 2]).mean.round(decimals=3)
    tensor([1.], dtype=torch.float64)
    """

    known_noise: Tensor | None
    column_scale: Tensor
    _renews_curvature = True
    _last_jitter: Tensor | None = None
    """Within `fit`, that of the latest evaluation."""

    @torch.inference_mode(False)
    def __init__(
        self,
        x: TensorLike,
        y: TensorLike,
        *,
        kernel: Any = None,
        mean: Any = None,
        noise_variance: TensorLike = None,
        fit_noise: bool = True,
    ) -> None:
        super().__init__()
        inputs, kernel_batch = read_inputs(x), getattr(kernel, "batch_shape", torch.Size())
        targets = targets_for(inputs, as_tensor(y, "y").to(inputs.device), kernel_batch)
        require_finite(targets.detach(), "y", -2)
        self.batch_shape = torch.broadcast_shapes(targets.shape[:-2], kernel_batch)
        self._check_size(inputs, 1)
        values = targets.detach().double().expand(*self.batch_shape, -1, -1)
        scales = spread(values)
        # The default kernel suits the first column, and the others are read in proportion.
        self.register_buffer("column_scale", scales / scales[..., :1] if kernel is None else torch.ones_like(scales))
        variance = (scales / self.column_scale).square().mean((-2, -1))
        self._mean_by_column = mean is None and targets.shape[-1] > 1
        if mean is None:
            centre = values.mean(-2) if self._mean_by_column else values.mean((-2, -1))
            mean = gpytorch.means.ConstantMean(batch_shape=centre.shape).to(centre)
            mean.raw_constant.data.copy_(centre)
        self._adopt(
            inputs, targets, default_kernel(inputs.detach().double(), variance) if kernel is None else kernel, mean
        )

        noise = (
            _FIRST_NOISE * variance if noise_variance is None else self._read_noise(noise_variance, inputs.shape[-2])
        )
        self.register_buffer("known_noise", noise if noise.ndim > variance.ndim else None)
        if self.known_noise is None:
            first = noise.maximum(_LEAST_NOISE * variance) if fit_noise else noise
            self.raw_noise = nn.Parameter(
                first.detach().log().expand(self.batch_shape).clone(), requires_grad=fit_noise
            )
            self.raw_noise_constraint = positive().to(variance)

    @property
    def noise_variance(self) -> Tensor:
        """A variance for each GP in the batch or, where it is known, for each point."""
        return self.raw_noise.exp() if self.known_noise is None else self.known_noise

    @property
    def jitter(self) -> Tensor:
        """The share by which the diagonal must be raised for the covariance to factor: usually 0."""
        return self._state().factor.jitter

    def log_evidence(self, x: TensorLike = None, y: TensorLike = None) -> Tensor:
        """log p(y | x) in nats, with no priors, differentiable. Pass ``x`` or ``y`` to stand in for the model's own."""
        data = self._data()
        inputs = data.x if x is None else self._read_new(x)
        targets = data.y if y is None else read_finite(y, "y", 0).to(data.y)
        if targets.shape != data.y.shape:
            targets = targets_for(inputs, targets, self.kernel.batch_shape)
        if inputs.shape[-2] != targets.shape[-2] or (data.noise is not None and inputs.shape[-2] != data.n):
            raise ValueError(
                f"x, y and any known noise need the same rows, got {tuple(inputs.shape)} and {tuple(targets.shape)}"
            )
        return self._log_evidence(Data(inputs, targets, data.noise))

    def predict(self, x: TensorLike, *, noise_variance: TensorLike = None) -> Prediction:
        """The posterior at each point of x, differentiable in x alone. Memory is linear in their number."""
        new, state = self._read_new(x), self._state()

        def moments(part: Tensor) -> tuple[Tensor, Tensor]:
            shift, variance = state.moments(select(self.kernel, part), full=False)
            return self._mean_at(part) + shift * self.column_scale, variance.expand(shift.shape[:-1])[..., None]

        point_bytes = 16 * state.covariance.n * new.shape[:-2].numel()
        noise = None if self.known_noise is not None else self.noise_variance.detach()
        noise = noise if noise_variance is None else self._read_noise(noise_variance, new.shape[-2])
        mean, variance = _chunks.in_chunks(moments, new, point_bytes, -2)
        return self._prediction(mean, variance, noise)

    def predict_mean(self, x: TensorLike) -> Tensor:
        """The mean of `predict` alone, at O(n) for each point in place of O(n²)."""
        new, state = self._read_new(x), self._state()

        def mean(part: Tensor) -> tuple[Tensor]:
            return (self._mean_at(part) + state.shift(select(self.kernel, part)) * self.column_scale,)

        return _chunks.in_chunks(mean, new, 16 * state.covariance.n * new.shape[:-2].numel(), -2)[0].squeeze(-1)

    def posterior(self, x: TensorLike) -> gpytorch.distributions.MultivariateNormal:
        """The joint distribution of the latent values at x. Target columns become its last batch dimension."""
        new, state = self._read_new(x), self._state()
        require_memory(
            40 * new[..., 0].numel() * new.shape[-2], new.device, f"a joint posterior of {new.shape[-2]:,} points"
        )

        def moments(points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            shift, covariance = state.moments(select(self.kernel, points), full=True)
            prior = state.covariance.prior(select(self.kernel, points), full=False)
            return self._mean_at(points) + shift * self.column_scale, covariance, prior

        mean, covariance, prior = _chunks.to_points_only(moments, new)
        if mean.shape[-1] == 1:
            return normal(mean[..., 0], covariance, prior)
        factors = self.column_scale.mT.square()
        return normal(mean.mT, factors[..., None] * covariance[..., None, :, :], factors * prior[..., None, :])

    @torch.no_grad()
    def leave_one_out(self) -> Prediction:
        """For each training point, the prediction from all the others at the present hyperparameters."""
        state, data = self._state(), self._data()
        precision = linalg.inverse_diagonal(linalg.invert_factor_(state.factor.lower.clone()))[..., None]
        variance = (1 / precision - self._noise(data)[..., None]).clamp(min=0)
        return self._prediction(
            data.y - state.alpha / precision * self.column_scale, variance, self.noise_variance.detach()
        )

    @torch.no_grad()
    def add_observations(self, x: TensorLike, y: TensorLike, *, noise_variance: TensorLike = None) -> Self:
        """Append rows in O(n²) each, keeping the hyperparameters. A model with known noise needs theirs too."""
        new, state = self._read_new(x), self._state()
        targets = targets_for(new, read_finite(y, "y", 0).to(new), self.batch_shape)
        if targets.shape[-1] != self.y.shape[-1] or new.shape[:-2] != self.batch_shape:
            raise ValueError(
                f"new rows must be shaped as the model's {tuple(self.y.shape)}, got {tuple(targets.shape)}"
            )
        if (noise_variance is None) != (self.known_noise is None):
            raise ValueError(
                "pass noise_variance for the new rows if, and only if, the model's noise is known by point"
            )
        noise = self.noise_variance if noise_variance is None else self._read_noise(noise_variance, new.shape[-2])
        noise = self._by_point(noise).expand(*self.batch_shape, new.shape[-2])

        old, active = state.factor, select(self.kernel, new)
        lower = dense.new_matrix(self.batch_shape, state.covariance.n + new.shape[-2], new, copies=2)
        white, n = linalg.whiten(old.lower, state.covariance.cross(active)), state.covariance.n
        corner = state.covariance.prior(active, full=True) + torch.diag_embed(noise)
        start = corner.diagonal(dim1=-2, dim2=-1).mul_(1 + old.jitter[..., None]).clone()
        lower[..., :n, :n], lower[..., n:, :n], lower[..., n:, n:] = old.lower, white.mT, corner - white.mT @ white
        sound = ~linalg.factor_(lower[..., n:, n:]) & dense.has_clear_pivots(lower[..., n:, n:], start, lower.shape[-1])

        self.x, self.y = (
            torch.cat([a.expand(*self.batch_shape, -1, -1), b], -2) for a, b in ((self.x, new), (self.y, targets))
        )
        if self.known_noise is not None:
            self.known_noise = torch.cat([self.known_noise, noise], -1)
        if sound.all() and not isinstance(state.covariance, Whole):  # otherwise the next use factors afresh
            data = self._data()
            self._remember(
                Posterior(
                    self._covariance(data.x), linalg.solve(lower, self._residuals(data)), Factor(lower, old.jitter)
                )
            )
        return self

    def _read_noise(self, noise_variance: TensorLike, n: int) -> Tensor:
        """One variance, at the batch's shape, or one for each of n points."""
        noise = read_finite(noise_variance, "noise_variance", -1).to(self.x.device, torch.float64)
        noise = noise[..., 0] if noise.shape == (*self.batch_shape, n, 1) else noise
        if noise.shape not in ((), (n,), (*self.batch_shape, n)) or (noise < 0).any():
            raise ValueError(
                f"noise_variance must be a number or {n} of them, none negative; got shape {tuple(noise.shape)}"
            )
        return noise.expand((*self.batch_shape, n)[: len(self.batch_shape) + bool(noise.ndim)]).clone()

    def _by_point(self, noise: Tensor) -> Tensor:
        return noise[..., None] if noise.ndim == len(self.batch_shape) else noise

    def _prediction(self, mean: Tensor, variance: Tensor, noise: Tensor | None) -> Prediction:
        """From (..., m, columns) and (..., m, 1), in the first column's units."""
        factors = self.column_scale.square()
        noise = None if noise is None else (self._by_point(noise)[..., None] * factors).expand_as(mean).squeeze(-1)
        return Prediction(mean.squeeze(-1), (variance * factors).squeeze(-1), noise)

    def _data(self) -> Data:
        return super()._data()._replace(noise=self.known_noise)

    def _noise(self, data: Data) -> Tensor:
        return self.raw_noise.exp()[..., None] if data.noise is None else data.noise

    def _mean_at(self, x: Tensor) -> Tensor:
        mean: Tensor = self.mean(x[..., None, :, :]).mT if self._mean_by_column else self.mean(x)[..., None]
        return mean

    def _residuals(self, data: Data) -> Tensor:
        return (data.y - self._mean_at(data.x)) / self.column_scale

    def _log_evidence(self, data: Data, strict: bool = True) -> Tensor:
        covariance = self._covariance(data.x)
        value, jitter = dense.log_density(covariance, self._noise(data), self._residuals(data), strict)
        if not strict:
            self._last_jitter = jitter
        return value - data.n * self.column_scale.log().sum((-2, -1))

    def _solve(self) -> Posterior:
        data = self._data()
        return dense.gaussian_posterior(self._covariance(data.x), self._noise(data), self._residuals(data))

    def _fitted_evidence(self) -> Tensor:
        self._last_jitter = None
        data, lower = self._data(), self._state().factor.lower
        return dense.density_from(lower, self._residuals(data)) - data.n * self.column_scale.log().sum((-2, -1))

    def _data_scale(self) -> tuple[Tensor, Values]:
        variance = (spread(self._data().y) / self.column_scale).square().mean((-2, -1))
        values: Values = {self.raw_noise: _FIRST_NOISE * variance} if self.known_noise is None else {}
        if type(self.mean) is gpytorch.means.ConstantMean and self.mean.batch_shape == self.batch_shape:
            values[self.mean.raw_constant] = self._data().y.detach().mean((-2, -1))
        if type(self.mean) is gpytorch.means.LinearMean and not self.batch_shape and self.mean.weights.ndim == 2:
            x, y, _ = self._data().detached()
            centre, level = (x.mean(0), y.mean()) if self.mean.bias is not None else (0 * x[0], 0 * y.mean())
            slopes = torch.linalg.pinv((x - centre) / spread(x)) @ (y.mean(1, keepdim=True) - level) / spread(x).mT
            values |= {self.mean.weights: slopes, self.mean.bias: level - centre @ slopes}
        return variance, values

    def _floors(self) -> Values:
        return {self.raw_noise: _LEAST_NOISE * self._data_scale()[0]} if self.known_noise is None else {}

    def _units(self) -> Values:
        data = self._data().detached()
        scales = spread(data.y)[..., 0, :]
        if self._mean_by_column:
            return {self.mean.raw_constant: scales}
        units = {p: scales[..., 0] if p.shape == scales.shape[:-1] else scales.mean() for p in self.mean.parameters()}
        if type(self.mean) is gpytorch.means.LinearMean:
            x = data.x.flatten(0, -2)
            units[self.mean.weights] = scales.mean() / spread(x).mT
            if self.mean.bias is not None:  # far from the origin, a small change of slope needs a large one of bias
                units[self.mean.bias] = scales.mean() * (1 + (x.mean(0) / spread(x)).norm())
        return units

    @torch.no_grad()
    def _information(self, data: Data, point: Tensor, coordinates: Coordinates) -> Tensor:
        """The average information ½(∂K α)ᵀK⁻¹(∂K α) + ∂μᵀK⁻¹∂μ, with the derivatives by differences."""
        coordinates.write(point)
        covariance, residuals, noise = self._covariance(data.x), self._residuals(data), self._noise(data)
        assert self._last_jitter is not None
        lower = dense.factorise_again(covariance.fill_, noise.expand(*self.batch_shape, data.n), self._last_jitter)
        alpha = linalg.solve(lower, residuals)

        def rest() -> Tensor:
            return torch.stack(torch.broadcast_tensors(self._noise(data)[..., None] * alpha, self._residuals(data)))

        changes = [
            torch.cat([(of_kernel + of_noise) / math.sqrt(2), of_residuals], -1)
            for of_kernel, (of_noise, of_residuals) in self._changes(data, point, coordinates, alpha, rest)
        ]
        white = (
            linalg.whiten(lower, torch.stack(changes, -1).flatten(-2)).unflatten(-1, (-1, len(changes))).flatten(-3, -2)
        )
        return torch.matmul(white.mT, white)
