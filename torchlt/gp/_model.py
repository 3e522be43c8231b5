"""What regression and classification share: data, hyperparameters, fitting, and a posterior that is never stale."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar

import gpytorch
import torch
from linear_operator.operators import CholLinearOperator, TriangularLinearOperator
from torch import Tensor, nn

from torchlt._core.inputs import TensorLike, as_integer
from torchlt._core.memory import require_memory
from torchlt._evaluation.predictors import fitting
from torchlt.gp._data import Data, read_inputs, typical_lengthscales
from torchlt.gp._fitting import search
from torchlt.gp._fitting.coordinates import Coordinates
from torchlt.gp._fitting.report import FitReport
from torchlt.gp._inference.dense import posterior_root
from torchlt.gp._kernels.covariance import Covariance, select
from torchlt.gp._kernels.stationary import covariance_of

State = TypeVar("State")
Values = dict[Tensor, Tensor]
"""A tensor for each of some parameters."""


class Model(nn.Module, ABC, Generic[State]):
    x: Tensor
    y: Tensor
    kernel: gpytorch.kernels.Kernel
    mean: gpytorch.means.Mean
    batch_shape: torch.Size
    report: FitReport | None = None
    """How the last `fit` went."""
    _smallest_subset = 400
    _renews_curvature = False
    """Whether `_information` is near enough to the Hessian to be worth taking again as a fit moves."""
    _cached: tuple[list[Any], State] | None = None

    @abstractmethod
    def _log_evidence(self, data: Data, strict: bool = True) -> Tensor: ...

    @abstractmethod
    def _solve(self) -> State:
        """All that predictions need from the training data."""

    def _adopt(self, x: Tensor, y: Tensor, kernel: Any, mean: Any) -> None:
        """Take the data (..., n, ·), a kernel and a mean, and refuse what cannot work."""
        if not isinstance(kernel, gpytorch.kernels.Kernel) or not isinstance(mean, gpytorch.means.Mean):
            raise TypeError(f"kernel and mean must be a gpytorch Kernel and Mean, got {kernel!r} and {mean!r}")
        self.kernel, self.mean = kernel.to(x.device, torch.float64), mean.to(x.device, torch.float64)
        if kernel.num_outputs_per_input(x, x) != 1:
            raise ValueError(
                f"{type(kernel).__name__} has several rows for each point; give each output its own row with a task "
                "column and IndexKernel, or train a gpytorch model with gp.ExactMarginalLogLikelihood"
            )
        if any(getattr(part, "grid_is_dynamic", False) for part in kernel.modules()):
            raise ValueError("a GridInterpolationKernel needs grid_bounds, or it would change with the test points")
        with torch.no_grad():  # some kernels make their buffers at the first call, and a state_dict needs them
            self._covariance(x[..., :1, :].double()).tile(slice(1), slice(1))
        for name, values in (("x", x), ("y", y)):
            # A tensor that needs gradients is held as it is, so that an optimiser's steps on it are seen.
            self.register_buffer(
                name, values if values.requires_grad else values.to(x.device, torch.float64, copy=True)
            )

    def _check_size(self, x: Tensor, matrices: float) -> None:
        if x.numel() == 0:
            raise ValueError(f"x must hold at least one point, got shape {tuple(x.shape)}")
        n = x.shape[-2]
        require_memory(int(8 * matrices * self.batch_shape.numel() * n * n), x.device, f"an exact GP on {n:,} points")

    def _data(self) -> Data:
        return Data(self.x.double(), self.y.to(self.x.device, torch.float64))

    def _covariance(self, x: Tensor) -> Covariance:
        return covariance_of(self.kernel, select(self.kernel, x))

    def _read_new(self, x: TensorLike) -> Tensor:
        new = read_inputs(x, self.x.shape[-1]).to(self.x.device, torch.float64)
        try:
            return new.expand(*torch.broadcast_shapes(self.batch_shape, new.shape[:-2]), -1, -1)
        except RuntimeError as error:
            raise ValueError(
                f"x of shape {tuple(new.shape)} does not suit a batch of {tuple(self.batch_shape)}"
            ) from error

    def fit(self, *, max_evaluations: int = 400, progress: bool = True) -> Self:
        """Maximise the log evidence plus the log priors over the parameters that require gradients. See ``.report``."""
        most, before = as_integer(max_evaluations, "max_evaluations"), [p.detach().clone() for p in self.parameters()]
        self._cached = None
        try:
            with fitting(self.x.device):
                outcome = search.fit(self, most, progress)
            with torch.no_grad():
                self.report = FitReport(*outcome, self._fitted_evidence())
        except BaseException:  # Ctrl-C too: the parameters may be at some wild trial point
            with torch.no_grad():
                for parameter, value in zip(self.parameters(), before, strict=True):
                    parameter.copy_(value)
            raise
        return self

    @abstractmethod
    def _fitted_evidence(self) -> Tensor:
        """The log evidence, from `_state`."""

    @abstractmethod
    def _data_scale(self) -> tuple[Tensor, Values]:
        """The latent variance that the data suggests, and starting values for parameters outside the kernel."""

    def _units(self) -> Values:
        return {}

    def _floors(self) -> Values:
        return {}

    def _ceilings(self) -> Values:
        return {}

    def _own_log_prior(self) -> Tensor | float:
        """For each GP in the batch, beyond the priors of the kernel and mean."""
        return 0.0

    def _information(self, data: Data, point: Tensor, coordinates: Coordinates) -> Tensor | None:
        """Roughly minus the Hessian of the log evidence, for the problems that were last evaluated at this point."""
        return None

    def _changes(
        self, data: Data, point: Tensor, coordinates: Coordinates, weights: Tensor, rest: Callable[[], Tensor]
    ) -> list[tuple[Tensor, Tensor]]:
        """For each coordinate, the slopes of K·weights and of ``rest()`` at the present point, by differences."""
        step, changes = 1e-4, []
        change, others = self._covariance(data.x).change_times(weights), rest()
        axes = torch.eye(point.shape[1], dtype=point.dtype, device=point.device)
        for axis, moves_kernel in zip(axes, coordinates.belong_to(self.kernel), strict=True):
            coordinates.write(point + step * axis)
            of_kernel = change(self._covariance(data.x)) if moves_kernel else torch.zeros_like(weights)
            changes.append((of_kernel / step, (rest() - others) / step))
        return changes

    def _lengthscales(self) -> Values:
        return {
            part.raw_lengthscale: part.lengthscale
            for part in self.kernel.modules()
            if getattr(part, "has_lengthscale", 0)
        }

    def _starts(self) -> list[Values]:
        """The present values; the data's own scale; and lengthscales near the spacing of the points."""
        (variance, others), kernels = self._data_scale(), gpytorch.kernels
        terms = self.kernel.kernels if isinstance(self.kernel, kernels.AdditiveKernel) else [self.kernel]
        for term in terms:
            if isinstance(term, kernels.ScaleKernel):
                others[term.raw_outputscale] = _mean_to(variance / len(terms), term.raw_outputscale)
        base = self.kernel.base_kernel if isinstance(self.kernel, kernels.ScaleKernel) else self.kernel
        if type(base) not in (kernels.RBFKernel, kernels.MaternKernel, kernels.RQKernel):
            return [{}, others]
        x = select(self.kernel, self._data().detached().x)
        lengths = _mean_to(typical_lengthscales(x, shared=base.raw_lengthscale.shape[-1] == 1), base.raw_lengthscale)
        shrink = 3 * min(x.shape[-2], 500) ** (-1 / x.shape[-1])
        return [
            {},
            *(others | {base.raw_lengthscale: lengths * factor} for factor in [1.0, shrink][: 1 + (shrink < 0.5)]),
        ]

    def _state(self) -> State:
        """`_solve`, cached for as long as every tensor and plain setting in the model keeps its value."""
        if self._cached is None or not _are_same(self._cached[0], self._settings()):
            self._cached = None
            with torch.inference_mode(False), torch.no_grad():
                self._remember(self._solve())
        return self._cached[1]  # type: ignore[index]

    def _remember(self, state: State) -> None:
        self._cached = [item.detach().clone() if isinstance(item, Tensor) else item for item in self._settings()], state

    def _settings(self) -> list[Any]:
        settings: list[Any] = []
        for module in self.modules():
            held = vars(module) | module._parameters | module._buffers
            settings += [
                id(module),
                *(value for value in held.values() if isinstance(value, Tensor | float | int | str)),
            ]
        return settings

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def moved(tensor: Tensor) -> Tensor:  # a parent's .float() or .half() must not round the data
            result = fn(tensor)
            return result if result.dtype == tensor.dtype else tensor.to(result.device)

        return super()._apply(moved, recurse)  # type: ignore[no-any-return]

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_cached": None}  # type: ignore[no-any-return]

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        # A stored model may have gained observations, and the present data may be the caller's own tensors.
        for name, buffer in self._buffers.items():
            stored = state.get(prefix + name)
            if buffer is not None and stored is not None and stored.ndim == buffer.ndim:
                self._buffers[name] = stored.detach().to(buffer.device, copy=True)
        super()._load_from_state_dict(state, prefix, *args)


def _mean_to(values: Tensor, parameter: Tensor) -> Tensor:
    """The geometric mean of values over the dimensions that a parameter shares."""
    logarithms = values.log().expand(torch.broadcast_shapes(values.shape, parameter.shape))
    return (logarithms.sum_to_size(parameter.shape) * (parameter.numel() / logarithms.numel())).exp()


def _are_same(first: list[Any], second: list[Any]) -> bool:
    differences: list[Tensor] = []  # of tensors on a card, to be read in one wait

    def may_be_same(a: Any, b: Any) -> bool:
        if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
            return type(a) is type(b) and bool(a == b)
        if a.device != b.device or a.dtype != b.dtype:
            return False
        if a.is_cpu or a.shape != b.shape:
            return a.equal(b)
        differences.append(a.ne(b).flatten())
        return True

    if len(first) != len(second) or not all(map(may_be_same, first, second)):
        return False
    return not (differences and torch.cat(differences).any())


def normal(mean: Tensor, covariance: Tensor, prior_variance: Tensor) -> gpytorch.distributions.MultivariateNormal:
    """A gpytorch distribution that holds its Cholesky factor, so that it samples exactly at any size."""
    lower = TriangularLinearOperator(posterior_root(covariance, prior_variance))
    return gpytorch.distributions.MultivariateNormal(mean, CholLinearOperator(lower))
