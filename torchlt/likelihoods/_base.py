"""The likelihood interface."""

from abc import ABC, abstractmethod
from functools import partial

import torch
from torch import Tensor

from torchlt import linalg
from torchlt._core.inputs import as_integer
from torchlt._elementwise import Formula, apply, can_check, loss_shape, reduce, working_dtype


class Likelihood(torch.nn.Module, ABC):
    """A distribution of a target y given a model's output f. Write `nll` and `sample` to add one."""

    takes_vectors = False
    """Whether each example's f is a vector along the last dimension, as class scores are."""
    can_separate = False
    """Whether the nll can fall for ever as f grows, so that some data has no finite maximum likelihood."""

    @abstractmethod
    def nll(self, f: Tensor, y: Tensor) -> Tensor:
        """−log p(y | f) for each example: normalised, in nats."""

    @abstractmethod
    def sample(self, f: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """Draw one y for each f, from ``generator`` or else from torch's global one."""

    def mean(self, f: Tensor) -> Tensor:
        """E[y | f]."""
        raise NotImplementedError(f"{type(self).__name__} must define mean(f)")

    def variance(self, f: Tensor) -> Tensor:
        """Var[y | f]."""
        raise NotImplementedError(f"{type(self).__name__} must define variance(f)")

    def kl(self, f: Tensor, other: Tensor) -> Tensor:
        """KL(p(· | f) ‖ p(· | other)) for each example."""
        raise NotImplementedError(f"{type(self).__name__} must define kl(f, other)")

    def derivatives(self, f: Tensor, y: Tensor, order: int = 3) -> tuple[Tensor, ...]:
        """The first ``order`` derivatives of `nll` in f, for each example. For a vector f each adds a dimension."""
        as_integer(order, "order")
        f = f.to(working_dtype(f.dtype))
        if not self.takes_vectors:
            f = f.expand(loss_shape(f, y))

        def up_to(count: int, f: Tensor) -> tuple[Tensor, ...]:
            if count == 0:
                return (self.nll(f, y),)
            # Examples do not interact, so one direction serves them all.
            axes = torch.eye(f.shape[-1], dtype=f.dtype, device=f.device) if self.takes_vectors else f.new_ones(1)
            parts = [
                torch.func.jvp(partial(up_to, count - 1), (f,), (axis.expand_as(f).contiguous(),)) for axis in axes
            ]
            slopes = [part[1][-1] for part in parts]
            return *parts[0][0], torch.stack(slopes, -1) if self.takes_vectors else slopes[0]

        if can_check([y]):
            self.check_target(y)
        return up_to(order, f.contiguous())[1:]

    def newton_terms(self, f: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """The slope, and a curvature that is never negative: the second derivative where that will do."""
        slope, curvature = self.derivatives(f, y, 2)
        if not self.takes_vectors:
            return slope, curvature.abs()
        values, vectors = linalg.in_batches(torch.linalg.eigh, curvature.nan_to_num(0.0, 0.0, 0.0))
        return slope, vectors * values.abs()[..., None, :] @ vectors.mT

    def reduced_nll(self, f: Tensor, y: Tensor, reduction: str) -> Tensor:
        """`nll` under the reduction "mean", "sum" or "none"."""
        return reduce(self.nll(f, y), reduction)

    def check_target(self, y: Tensor) -> None:
        """Raise ``ValueError`` for a y that cannot occur, on any device."""


class ElementwiseLikelihood(Likelihood):
    """A likelihood given by one formula of (f, y, *parameters), from which it gets its fast paths."""

    formula: Formula

    def nll(self, f: Tensor, y: Tensor) -> Tensor:
        return self.reduced_nll(f, y, "none")

    def reduced_nll(self, f: Tensor, y: Tensor, reduction: str) -> Tensor:
        return apply(self.formula, f, y, (), reduction)

    def check_target(self, y: Tensor) -> None:
        if 1 in self.formula.domains:
            self.formula.domains[1].check(y)
