"""Gaussian-process regression."""

from typing import Any, Self

import gpytorch
import torch
from torch import Tensor, nn

from torchlt._core.inputs import TensorLike, as_tensor, require_finite
from torchlt.gp import _defaults
from torchlt.gp._columns import Columns
from torchlt.gp._data import Data, read_finite, spread, targets_for
from torchlt.gp._fitting.guide import Guide
from torchlt.gp._inference.base import Inference, Moments, Problem
from torchlt.gp._inference.exact import Exact
from torchlt.gp._inference.low_rank import LowRank
from torchlt.gp._kernels.covariance import select
from torchlt.gp._model import Model, normal
from torchlt.gp._prediction import Prediction

_FIRST_NOISE, _LEAST_NOISE = 0.1, 1e-10  # shares of the targets' variance


class GPRegression(Model):
    """y = f(x) + Gaussian noise, with f a Gaussian process.

    Args:
        x: Inputs (n,), (n, dim), or (..., n, dim) for a batch; or a table, whose columns are then matched by name.
            With ``None`` or no rows, the model predicts from its prior.
        y: Targets (..., n) or (..., n, columns). Columns share the kernel, and each has its own noise.
        kernel: Any gpytorch kernel, which `fit` changes in place. By default a scaled Matérn-5/2 under weak priors.
        mean: Any gpytorch mean. By default a constant.
        noise_variance: A number, or one for each column, is where `fit` starts. One for each point is known and fixed.
        fit_noise: Whether `fit` may change the noise.

    >>> import math
    >>> x = torch.linspace(0, 6, 30)
    >>> GPRegression(x, x.sin()).fit().predict([math.pi / 2]).mean.round(decimals=3)
    tensor([1.], dtype=torch.float64)
    """

    known_noise: Tensor | None
    column_scale: Tensor
    """The size of each column beside the first, which the default kernel suits. It is (..., 1, columns)."""
    target_columns: Columns | None = None
    likelihood = None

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
        inputs, targets = self._read_data(x, y, kernel)
        values = targets.detach().double().expand(*self.batch_shape, -1, -1)
        scales = spread(values)
        self.register_buffer("column_scale", scales / scales[..., :1] if kernel is None else torch.ones_like(scales))

        self._mean_by_column = mean is None and targets.shape[-1] > 1
        if mean is None:
            centre = values.mean(-2).nan_to_num(0.0).squeeze(-1)
            mean = gpytorch.means.ConstantMean(batch_shape=centre.shape).to(centre)
            mean.raw_constant.data.copy_(centre)
        is_default = kernel is None
        if is_default:
            kernel = _defaults.default_kernel(inputs.detach().double(), scales[..., 0, 0].square())
        self._adopt(inputs, targets, kernel, mean)
        self._restrained = is_default
        self._adopt_noise(noise_variance, fit_noise, scales[..., 0, :].square())
        self._require_room()

    def _read_data(self, x: TensorLike, y: TensorLike, kernel: Any) -> tuple[Tensor, Tensor]:
        kernel_batch = getattr(kernel, "batch_shape", torch.Size())
        if x is None and y is None:
            held = kernel.parameters() if isinstance(kernel, nn.Module) else iter(())
            given = next(held, torch.empty(0, device="cpu")).detach().new_empty(0)
            inputs = given.view(0, 0)
        else:
            inputs = self._read_training_inputs(x, kernel)
            self.target_columns = Columns.of_targets(y)
            given = as_tensor(y, "y").to(inputs.device)
        targets = targets_for(inputs, given, kernel_batch)
        require_finite(targets.detach(), "y", -2)
        self.batch_shape = torch.broadcast_shapes(targets.shape[:-2], kernel_batch)
        return inputs, targets

    def _adopt_noise(self, noise_variance: TensorLike, fit_noise: bool, variances: Tensor) -> None:
        """The targets' ``variances`` are (..., columns)."""
        if noise_variance is None:
            noise, is_known = _FIRST_NOISE * variances, False
        else:
            noise, is_known = self._read_noise(noise_variance, self.x.shape[-2])
        self.register_buffer("known_noise", noise.squeeze(-1) if is_known else None)
        if not is_known:
            first = noise.maximum(_LEAST_NOISE * variances) if fit_noise else noise.expand_as(variances)
            self.raw_noise = nn.Parameter(first.detach().log().squeeze(-1).clone(), requires_grad=fit_noise)
            self.raw_noise_constraint = _defaults.positive().to(variances)

    @property
    def noise_variance(self) -> Tensor:
        """A variance for each GP in the batch and each of several columns or, where it is known, for each point."""
        return self.raw_noise.exp() if self.known_noise is None else self.known_noise

    @property
    def jitter(self) -> Tensor:
        """The share by which the diagonal must be raised for the covariance to factor: usually 0."""
        return self._state().posterior.jitter

    def log_evidence(self, x: TensorLike = None, y: TensorLike = None) -> Tensor:
        """log p(y | x) in nats, with no priors. It is differentiable in the hyperparameters and the data.

        Args:
            x: Inputs that stand in for the model's own, such as a network's features.
            y: Targets that stand in for the model's own.
        """
        data = self._data()
        inputs = data.x if x is None else self._read_new(x)
        targets = data.y if y is None else self._read_targets(y).to(data.y)
        if targets.shape != data.y.shape:
            targets = targets_for(inputs, targets, self.kernel.batch_shape)
        if inputs.shape[-2] != targets.shape[-2] or (data.noise is not None and inputs.shape[-2] != data.n):
            raise ValueError(
                f"x, y and any known noise need the same rows, got {tuple(inputs.shape)} and {tuple(targets.shape)}"
            )
        return self._log_evidence(Data(inputs, targets, data.noise))

    def predict(self, x: TensorLike, *, noise_variance: TensorLike = None) -> Prediction:
        """The posterior at each point, differentiable in x alone. Memory is linear in the number of points.

        Args:
            x: The points.
            noise_variance: That of new observations there, in any form that the model takes. By default the model's.
        """
        new = self._read_new(x)
        noise = self._noise() if self.known_noise is None else None
        if noise_variance is not None:
            noise = self._noise_by_point(noise_variance, new.shape[-2])
        mean, variance = self._at_points(new, lambda moments: moments[:2])
        return self._prediction(Moments(mean, variance), noise)

    def predict_mean(self, x: TensorLike) -> Tensor:
        """The mean of `predict` alone, at O(n) for each point in place of O(n²).

        Args:
            x: The points.
        """
        return self._means(self._read_new(x)).squeeze(-1)

    def posterior(self, x: TensorLike) -> gpytorch.distributions.MultivariateNormal:
        """The joint distribution of the latent values. Target columns become its last batch dimension.

        Args:
            x: The points.
        """
        mean, root = self._distribution(self._read_new(x))
        if mean.shape[-1] == 1:
            return normal(mean[..., 0], root[..., 0, :, :])
        return normal(mean.mT, root)

    def leave_one_out(self) -> Prediction:
        """For each training point, the prediction from all the others at the present hyperparameters."""
        return self._prediction(self._left_out(), self._noise())

    @torch.no_grad()
    def add_observations(self, x: TensorLike, y: TensorLike, *, noise_variance: TensorLike = None) -> Self:
        """Append rows in O(n²) each, keeping the hyperparameters.

        Args:
            x: The new inputs.
            y: Their targets.
            noise_variance: Theirs, if and only if the model's noise is known by point.

        Returns:
            The model.
        """
        new = self._read_new(x)
        targets = targets_for(new, self._read_targets(y).to(new), self.batch_shape)
        if targets.shape[-1] != self.y.shape[-1] or new.shape[:-2] != self.batch_shape:
            raise ValueError(
                f"new rows must be shaped as the model's {tuple(self.y.shape)}, got {tuple(targets.shape)}"
            )
        if (noise_variance is None) != (self.known_noise is None):
            raise ValueError(
                "pass noise_variance for the new rows if, and only if, the model's noise is known by point"
            )
        noise = None if noise_variance is None else self._noise_by_point(noise_variance, new.shape[-2])
        before = self._state().posterior

        if noise is not None:
            columns = max(noise.shape[-1], self._noise().shape[-1])
            both = [self._noise().expand(*self.batch_shape, -1, columns), noise.expand(*new.shape[:-1], columns)]
            self.known_noise = torch.cat(both, -2).squeeze(-1)
        self.y = torch.cat([self.y.expand(*self.batch_shape, -1, -1), targets], -2)
        self.x = torch.cat([self.x.expand(*self.batch_shape, -1, -1), new], -2) if self.x.numel() else new.clone()
        self._solve(before.extended)
        return self

    def _read_targets(self, y: TensorLike) -> Tensor:
        is_matched = self.target_columns is not None and self.target_columns.by_name
        return read_finite(self.target_columns.read(y, "y") if is_matched else y, "y", 0)  # type: ignore[union-attr]

    def _read_noise(self, noise_variance: TensorLike, n: int) -> tuple[Tensor, bool]:
        """Variances (..., columns or 1) or (..., n, columns or 1), and whether they are the latter: by point."""
        noise = read_finite(noise_variance, "noise_variance", -1).to(self.x.device, torch.float64)
        batch, columns = self.batch_shape, self.y.shape[-1]
        if not (noise < 0).any():
            if noise.shape in ((n,), (*batch, n)):
                return noise.expand(*batch, n)[..., None].clone(), True
            if noise.shape in ((*batch, n, 1), (*batch, n, columns)):
                return noise.clone(), True
            if noise.shape == () or (columns > 1 and noise.shape in ((columns,), (*batch, columns))):
                return noise.expand(*batch, columns if noise.ndim else 1).clone(), False
        raise ValueError(
            f"noise_variance must be a number, one for each of {n} points or of the columns, or shaped as y, "
            f"and none negative; got shape {tuple(noise.shape)}"
        )

    def _noise_by_point(self, noise_variance: TensorLike, n: int) -> Tensor:
        noise, is_by_point = self._read_noise(noise_variance, n)
        return noise if is_by_point else noise[..., None, :]

    def _noise(self) -> Tensor:
        """(..., n or 1, columns or 1), in the data's units."""
        if self.known_noise is None:
            return self.raw_noise.exp().reshape(*self.batch_shape, 1, -1)
        return self.known_noise[..., None] if self.known_noise.ndim == len(self.batch_shape) + 1 else self.known_noise

    def _prediction(self, moments: Moments, noise: Tensor | None) -> Prediction:
        if noise is not None:
            noise = noise.detach().expand_as(moments.shift).squeeze(-1)
        return Prediction(moments.shift.squeeze(-1), moments.variance.squeeze(-1), noise)

    def _data(self) -> Data:
        return super()._data()._replace(noise=None if self.known_noise is None else self._noise())

    @property
    def _outputs(self) -> int:
        return self.y.shape[-1]

    def _output_scale(self) -> Tensor:
        return self.column_scale

    def _mean_at(self, mean: gpytorch.means.Mean, x: Tensor) -> Tensor:
        values: Tensor = mean(x[..., None, :, :]).mT if self._mean_by_column else mean(x)[..., None]
        return values

    def _problem(self, data: Data, parts: Any = None) -> Problem:
        parts, scale = parts or self, self.column_scale
        y = data.y / scale
        if not data.n:
            return Problem(parts.kernel, data.x, y, y)
        mean, y = torch.broadcast_tensors(self._mean_at(parts.mean, data.x) / scale, y)
        noise = self._noise() if data.noise is None else data.noise
        if scale.shape[-1] > 1 and (noise.shape[-1] > 1 or (scale != 1).any()):
            noise = noise / scale.square()  # otherwise the columns can share one factorisation
        return Problem(parts.kernel, select(parts.kernel, data.x), mean, y, noise)

    def _method(self, problem: Problem) -> Inference:
        return LowRank() if LowRank.suits(problem) else Exact()

    def _guide(self, data: Data) -> Guide:
        scales = spread(data.y.expand(*self.batch_shape, -1, -1))
        guide = Guide((scales / self.column_scale).square().mean((-2, -1)), data.y)
        guide.follow_mean(self.mean, data.x, data.y, self._mean_by_column)
        if self._restrained:
            _defaults.restrain_kernel(guide, self.kernel, data.x)
        if self.known_noise is None and self.raw_noise.requires_grad:
            variances = scales[..., 0, :].square()
            guide.starts[self.raw_noise] = _FIRST_NOISE * variances.squeeze(-1)
            guide.floors[self.raw_noise] = _LEAST_NOISE * variances.squeeze(-1)
            if self._restrained:
                _defaults.restrain_noise(guide, lambda: self.raw_noise, variances)
        return guide

    def _description(self) -> dict[str, Any]:
        return super()._description() | {"target_columns": self.target_columns and self.target_columns.to_state()}

    def _take_description(self, description: dict[str, Any]) -> None:
        super()._take_description(description)
        stored = description.get("target_columns")
        self.target_columns = stored and Columns.from_state(stored)

    def _upgrade_pickle(self) -> None:
        if self.known_noise is None:
            upgraded = _noise_by_column(self.raw_noise.detach(), self.column_scale, is_logarithm=True)
            self.raw_noise = nn.Parameter(upgraded, self.raw_noise.requires_grad)
        else:
            self.known_noise = _noise_by_column(self.known_noise, self.column_scale, is_logarithm=False)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        if f"{prefix}_extra_state" not in state and f"{prefix}column_scale" in state:  # version 1
            state[f"{prefix}_extra_state"] = self._description()
            for name, is_logarithm in ((f"{prefix}raw_noise", True), (f"{prefix}known_noise", False)):
                if name in state:
                    state[name] = _noise_by_column(state[name], state[f"{prefix}column_scale"], is_logarithm)
        super()._load_from_state_dict(state, prefix, *args)


def _noise_by_column(noise: Tensor, column_scale: Tensor, is_logarithm: bool) -> Tensor:
    """Version 1 stored one noise, in the first column's units, which the other columns had in proportion."""
    if column_scale.shape[-1] == 1:
        return noise
    if is_logarithm:
        return noise[..., None] + 2 * column_scale[..., 0, :].log()
    return noise[..., None] * column_scale.square()
