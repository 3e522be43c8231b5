"""Gaussian-process classification by the Laplace approximation."""

import math
import warnings
from dataclasses import dataclass
from typing import Any

import gpytorch
import numpy as np
import torch
from torch import Tensor

from torchlt._core.inputs import TensorLike, as_integer
from torchlt._core.memory import require_memory
from torchlt._core.random import derive_seed
from torchlt.gp import _chunks, _probabilities
from torchlt.gp._data import Data, default_kernel, read_inputs, targets_for, typical_lengthscales
from torchlt.gp._fitting.coordinates import Coordinates
from torchlt.gp._inference import dense, laplace
from torchlt.gp._inference.laplace import Laplace
from torchlt.gp._inference.mode import Labels
from torchlt.gp._kernels.covariance import select
from torchlt.gp._labels import encode
from torchlt.gp._model import Model, Values, normal
from torchlt.likelihoods import Bernoulli, Categorical, Likelihood

_FIRST_VARIANCE, _MOST_VARIANCE = 4.0, 25.0
_LENGTHSCALE_SPREAD = 1.0  # the standard deviation of the default prior on each log lengthscale


@dataclass(frozen=True, eq=False)
class ClassPrediction:
    """Latent moments, (..., m) or for three or more classes (..., m, classes); probabilities (..., m, classes); and
    the likeliest labels, as a tensor if the model's labels were one and else as a NumPy array."""

    mean: Tensor
    variance: Tensor
    probabilities: Tensor
    labels: Tensor | np.ndarray


class GPClassification(Model[Laplace]):
    """Labels from a latent Gaussian process, through the logit or probit link or, for three or more, the softmax.

    ``classes`` names all the classes, for a sample that may lack some.

    >>> model = GPClassification([0, 1, 2, 7, 8, 9], ["low"] * 3 + ["high"] * 3).fit()
    >>> model.classes.tolist(), model.predict([1.5, 8.5]).labels.tolist()
    (['high', 'low'], ['low', 'high'])
    """

    _smallest_subset = 200

    @torch.inference_mode(False)
    def __init__(
        self,
        x: TensorLike,
        y: TensorLike,
        *,
        kernel: Any = None,
        mean: Any = None,
        likelihood: Likelihood | None = None,
        classes: TensorLike | None = None,
    ) -> None:
        super().__init__()
        inputs, kernel_batch = read_inputs(x), getattr(kernel, "batch_shape", torch.Size())
        numbers, self._classes = encode(y, classes)
        self._gives_tensors = isinstance(y, Tensor)
        targets, count = targets_for(inputs, numbers.to(inputs.device), kernel_batch), len(self._classes)
        if targets.shape[-1] != 1:
            raise ValueError(
                f"y needs one label for each row, got shape {tuple(numbers.shape)}; for one-hot rows take argmax"
            )
        self.likelihood = (Bernoulli() if count == 2 else Categorical()) if likelihood is None else likelihood
        if type(self.likelihood) is not Categorical and (type(self.likelihood) is not Bernoulli or count > 2):
            raise ValueError(
                f"likelihood must be Categorical() or, for two classes, Bernoulli(); got {likelihood!r} for {count}"
            )
        self.batch_shape = torch.broadcast_shapes(targets.shape[:-2], kernel_batch)
        self._check_size(inputs, 2 * count + 4 if self.likelihood.takes_vectors else 2)
        allowed = [(), self.batch_shape, *[(*self.batch_shape, count)] * self.likelihood.takes_vectors]
        if (mean_batch := getattr(mean, "batch_shape", ())) not in allowed:
            raise ValueError(
                f"the mean's batch shape must be one of {list(map(tuple, allowed))}, got {tuple(mean_batch)}"
            )
        self._restrained = kernel is None
        if kernel is None:
            kernel = default_kernel(
                inputs.detach().double(), inputs.new_full(self.batch_shape, _FIRST_VARIANCE, dtype=torch.float64)
            )
        self._adopt(inputs, targets, kernel, gpytorch.means.ZeroMean() if mean is None else mean)
        self._guess: Tensor | None = None

    @property
    def classes(self) -> Tensor | np.ndarray:
        """The labels in sorted order, which is that of the probabilities' columns."""
        return torch.tensor(self._classes, device=self.x.device) if self._gives_tensors else self._classes.copy()

    @property
    def mode(self) -> Tensor:
        """The likeliest latent values at the training points."""
        return self._state().mode.f.squeeze(-1).clone()

    @property
    def converged(self) -> Tensor:
        """Whether Newton's method reached the mode."""
        return self._state().mode.converged

    def log_evidence(self, x: TensorLike = None) -> Tensor:
        """The approximate log p(y | x) in nats, with no priors, differentiable. ``x`` stands in for the model's own."""
        data = self._data()
        inputs = data.x if x is None else self._read_new(x)
        if inputs.shape[-2] != data.n:
            raise ValueError(f"x needs the model's {data.n} rows, got shape {tuple(inputs.shape)}")
        return self._log_evidence(data._replace(x=inputs))

    def predict(self, x: TensorLike, *, plug_in: bool = False, draws: int = 4096, seed: int = 0) -> ClassPrediction:
        """Latent moments and probabilities at each point of x, differentiable in x alone.

        Probabilities are integrated over the latent posterior: for the softmax, with ``draws`` quasi-random points.
        With ``plug_in`` they are those of the latent mean.
        """
        new, state = self._read_new(x), self._state()

        def moments(part: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            mean, spread = self._latent(state, part, full=False)
            return (
                mean,
                spread.diagonal(dim1=-2, dim2=-1),
                self._probabilities(mean, spread * (not plug_in), draws, seed),
            )

        point_bytes = 32 * state.mode.f.shape[-2:].numel() * new.shape[:-2].numel()
        return self._prediction(*_chunks.in_chunks(moments, new, point_bytes, -2))

    def posterior(self, x: TensorLike) -> gpytorch.distributions.MultivariateNormal:
        """The joint distribution of the latent values at x; for the softmax, a multitask one of shape (m, classes)."""
        new, state = self._read_new(x), self._state()
        size = new.shape[-2] * state.mode.f.shape[-1]
        require_memory(40 * new.shape[:-2].numel() * size**2, new.device, f"a joint posterior of {size:,} values")
        mean, covariance = _chunks.to_points_only(lambda points: self._latent(state, points, full=True), new)
        with torch.no_grad():
            prior = state.covariance.prior(select(self.kernel, new), full=False).repeat_interleave(mean.shape[-1], -1)
        flat = normal(mean.flatten(-2), covariance, prior)
        if not self.likelihood.takes_vectors:
            return flat
        return gpytorch.distributions.MultitaskMultivariateNormal(mean, flat.lazy_covariance_matrix)

    @torch.no_grad()
    def leave_one_out(self, *, draws: int = 4096, seed: int = 0) -> ClassPrediction:
        """For each training point, the posterior with its own term divided out. The mode is not found again."""
        state, data = self._state(), self._data()
        point_bytes = 32 * state.mode.f.numel()
        (spread,) = _chunks.in_chunks(lambda part: self._latent(state, part, full=False)[1:], data.x, point_bytes, -3)
        weights = self._labels(data).terms(state.mode.f)[1]
        curvature = (
            torch.diag_embed(weights) - weights[..., None] * weights[..., None, :] * self.likelihood.takes_vectors
        )
        spread = torch.linalg.solve(torch.eye(weights.shape[-1], device=spread.device) - spread @ curvature, spread)
        mean, spread = state.mode.f - (spread @ state.mode.a[..., None])[..., 0], (spread + spread.mT) / 2
        return self._prediction(mean, spread.diagonal(dim1=-2, dim2=-1), self._probabilities(mean, spread, draws, seed))

    def get_extra_state(self) -> dict[str, Any]:
        link = getattr(self.likelihood, "link", "softmax")
        return {
            "classes": self._classes.tolist(),
            "dtype": self._classes.dtype.str,
            "tensors": self._gives_tensors,
            "link": link,
        }

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self._classes, self._gives_tensors = np.array(state["classes"], state["dtype"]), state["tensors"]
        self.likelihood = Categorical() if state["link"] == "softmax" else Bernoulli(state["link"])
        self._cached = None

    def _latent(self, state: Laplace, new: Tensor, full: bool) -> tuple[Tensor, Tensor]:
        active = select(self.kernel, new)
        mean = self._mean_at(new) + state.covariance.cross(active).mT @ state.mode.a
        return mean, state.curvature.uncertainty(state.covariance, active, full)

    def _probabilities(self, mean: Tensor, covariance: Tensor, draws: int, seed: int) -> Tensor:
        draws, seed = as_integer(draws, "draws"), derive_seed(as_integer(seed, "seed", 0), "softmax")
        if isinstance(self.likelihood, Bernoulli):
            return _probabilities.of_two_classes(mean[..., 0], covariance[..., 0, 0], self.likelihood)
        return _probabilities.of_many_classes(mean, covariance, draws if covariance.any() else 1, seed)

    def _prediction(self, mean: Tensor, variance: Tensor, probabilities: Tensor) -> ClassPrediction:
        best = probabilities.argmax(-1) if self.likelihood.takes_vectors else (mean[..., 0] > 0).long()
        labels = self.classes[best if self._gives_tensors else best.cpu().numpy()]
        return ClassPrediction(mean.squeeze(-1), variance.squeeze(-1), probabilities, labels)

    def _mean_at(self, x: Tensor) -> Tensor:
        """(..., n, outputs). A softmax's mean may have the classes as its last batch dimension."""
        outputs = len(self._classes) if self.likelihood.takes_vectors else 1
        by_class = outputs > 1 and getattr(self.mean, "batch_shape", ()) == (*self.batch_shape, outputs)
        mean: Tensor = self.mean(x[..., None, :, :]).mT if by_class else self.mean(x)[..., None]
        return mean.expand(*torch.broadcast_shapes(self.batch_shape, x.shape[:-2]), x.shape[-2], outputs)

    def _labels(self, data: Data) -> Labels:
        y = data.y[..., 0].expand(*self.batch_shape, -1)
        return Labels(y.long() if self.likelihood.takes_vectors else y, self.likelihood)

    def _log_evidence(self, data: Data, strict: bool = True) -> Tensor:
        mean = self._mean_at(data.x)
        guess = None if strict else self._guess_for(mean)
        value, mode = laplace.log_evidence(self._covariance(data.x), mean, self._labels(data), guess)
        if strict:
            return _checked(value, mode.converged)
        self._guess = mode.a
        return value + torch.where(mode.converged, 0.0, torch.nan)

    def _guess_for(self, mean: Tensor) -> Tensor | None:
        """Within `fit` the last mode is a good start for the next, if it is for the same rows."""
        return self._guess if self._guess is not None and self._guess.shape == mean.shape else None

    def _solve(self) -> Laplace:
        data = self._data()
        state = laplace.approximate(self._covariance(data.x), self._mean_at(data.x), self._labels(data))[0]
        _checked(state.log_evidence, state.mode.converged)
        return state

    def _fitted_evidence(self) -> Tensor:
        self._guess = None
        return self._state().log_evidence

    def _data_scale(self) -> tuple[Tensor, Values]:
        return self.y.new_full(self.batch_shape, _FIRST_VARIANCE), {}

    def _ceilings(self) -> Values:
        return {self.kernel.raw_outputscale: self.y.new_full((), _MOST_VARIANCE)} if self._restrained else {}

    def _own_log_prior(self) -> Tensor | float:
        if not self._restrained:
            return 0.0
        shifts = self.kernel.base_kernel.raw_lengthscale - typical_lengthscales(self._data().x.detach()).log()
        penalty: Tensor = (shifts / _LENGTHSCALE_SPREAD).square().sum((-2, -1)) / 2
        return -penalty

    @torch.no_grad()
    def _information(self, data: Data, point: Tensor, coordinates: Coordinates) -> Tensor:
        """The average information of the Gaussian model that the approximation stands for."""
        coordinates.write(point)
        mean = self._mean_at(data.x)
        state = laplace.approximate(self._covariance(data.x), mean, self._labels(data), self._guess_for(mean))[0]
        slopes = self._changes(data, point, coordinates, state.mode.a, lambda: self._mean_at(data.x).clone())
        changes = [of_kernel / math.sqrt(2) + of_mean for of_kernel, of_mean in slopes]
        pulled = torch.stack([state.curvature.times(change).flatten(-2) for change in changes], -1)
        information = torch.stack(changes, -1).flatten(-3, -2).mT @ pulled
        identity = torch.eye(len(changes), dtype=point.dtype, device=point.device)
        return information + self._restrained * identity / _LENGTHSCALE_SPREAD**2


def _checked(value: Tensor, converged: Tensor) -> Tensor:
    finite, reached = torch.stack([value.isfinite().all(), converged.all()]).tolist()
    if not finite:
        raise dense.NotPositiveDefinite(
            "the Laplace approximation failed; check that the kernel is valid and its variance finite"
        )
    if not reached:
        warnings.warn("Newton's method did not reach the mode of the latent posterior; see .converged", stacklevel=4)
    return value
