"""The interfaces of a hypothesis and of a class of them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torchlt._core.inputs import TensorLike, as_tensor
from torchlt._core.series import subsets_up_to
from torchlt._evaluation.predictors import Predictors, Separate
from torchlt._geometry import bits
from torchlt._geometry.chunks import Chunk, collect
from torchlt._geometry.points import Points, read_points
from torchlt._geometry.scans.weights import heaviest_listed, require_feasible


class Hypothesis(ABC):
    """A set. Called on points (..., n, dim), it tells exactly which of them it holds."""

    @property
    def dim(self) -> int | None:
        return 1

    @abstractmethod
    def contains(self, points: Points) -> Tensor:
        """Booleans (sets, n)."""

    def __call__(self, points: TensorLike) -> Tensor:
        sets, batch_shape = read_points(points, self.dim)
        return self.contains(sets).reshape(*batch_shape, sets.n)

    def gives(self, points: Points, labels: Tensor) -> bool:
        return self.contains(points)[0].equal(labels)


class Bound(NamedTuple):
    """An upper bound, and what it rests on."""

    value: int | float
    reason: str


class HypothesisClass:
    """A family of sets. To add one, set ``dim`` and write `labelings`; all else is optional."""

    dim: int | None = 1
    """Coordinates for each point; ``None`` takes any number."""
    order_only = False
    """Whether all sets of n distinct points have the same labelings, up to order, so that one set settles all."""
    infinite = False
    """Whether the VC dimension is proved infinite. `best_points` must then be shattered at every size."""
    has_empty_set = False
    """Whether some member misses any given finite set."""

    def labelings(self, points: Tensor) -> TensorLike:
        """List the labelings of one point set (n, dim), in float64, as rows of 0 and 1. Rows may repeat."""
        raise NotImplementedError(f"{type(self).__name__} must define labelings(points)")

    def realize(self, points: Points, labels: Tensor) -> Hypothesis | None:
        """A member that gives one point set these labels, if there is one."""
        if not self.holds(points, labels):
            return None
        raise NotImplementedError(
            f"{type(self).__name__} has this labeling, but must define realize(points, labels) to name a hypothesis"
        )

    def vc_bound(self) -> Bound:
        return Bound(math.inf, "no upper bound is known")

    def growth_bound(self, n: int) -> Bound:
        dimension, reason = self.vc_bound()
        if dimension >= n:
            return Bound(1 << n, "the number of subsets")
        return Bound(subsets_up_to(n, int(dimension)), f"Sauer's lemma at VC dimension {dimension} ({reason})")

    def best_points(self, n: int) -> TensorLike | None:
        """A set of n points that is known to have many labelings: the search starts from it."""
        return torch.arange(n, device="cpu")[:, None].expand(n, self.dim or 1) if self.order_only else None

    def all_point_sets(self, n: int, device: torch.device) -> tuple[int, Iterable[Tensor]] | None:
        """Batches of point sets among which one has the most labelings, and how many sets they hold in all."""
        return (1, [torch.as_tensor(self.best_points(n), device=device)[None]]) if self.order_only else None

    def random_points(self, sets: int, n: int, device: torch.device) -> Tensor:
        """Candidates for the search, from the global generator: clouds, spheres and grids, at several scales."""
        points = torch.randn(sets, n, self.dim or 1, dtype=torch.float64, device=device)
        if points.shape[-1] > 1:
            points[1::4] /= points[1::4].norm(dim=-1, keepdim=True)
        points[2::4] = (points[2::4] * n).round()
        points[3::4] = points[3::4].mul(2).exp()
        return points

    def check(self, points: Points) -> None:
        """Raise ``ValueError`` for points that this class is not defined on."""

    # The methods below take a batch. Built-in classes replace them by faster ones.

    def chunks(self, points: Points) -> Iterator[Chunk]:
        """Every set's distinct labelings."""
        if points.unrounded is not None:
            raise ValueError(f"{type(self).__name__} gets its points in float64, which cannot hold these exactly")
        for index, values in enumerate(points.values):
            listed = self.labelings(values.clone())
            if not isinstance(listed, Tensor) and not hasattr(listed, "shape"):
                listed = [row.tolist() if hasattr(row, "tolist") else row for row in listed]
            rows = as_tensor(listed, "the result of labelings").to(points.device)
            if rows.ndim != 2 or rows.shape[1] != points.n or not len(rows) or ((rows != 0) & (rows != 1)).any():
                raise ValueError(
                    f"{type(self).__name__}.labelings must give at least one row of {points.n} zeros and ones, "
                    f"got shape {tuple(rows.shape)} with the values {rows.unique()[:5].tolist()}"
                )
            yield Chunk.of_block(torch.tensor([index], device=points.device), bits.pack(rows)[None]).distinct()

    def collected(self, points: Points) -> Chunk:
        return collect(self.chunks(points), len(points), points.n, points.device)

    def count(self, points: Points) -> Tensor:
        counts = torch.zeros(len(points), dtype=torch.int64, device=points.device)
        for chunk in self.chunks(points):
            counts.index_add_(0, chunk.sets, chunk.sizes)
        return counts

    def proved_count(self, best: Points) -> int | None:
        """The count of `best_points`, of any size, where it can be proved without listing the labelings."""
        return 1 << best.n if self.infinite and self.is_shattered(best) else None

    def estimate_count(self, points: Points) -> float:
        """Roughly how many labelings one set has, quickly; 0 if there is no telling."""
        return 0.0

    def is_shattered(self, points: Points) -> Tensor:
        if self.vc_bound().value < points.n:
            return torch.zeros(len(points), dtype=torch.bool, device=points.device)
        return self.count(points).double() == 2.0 ** min(points.n, 64)

    def holds(self, points: Points, labels: Tensor) -> bool:
        """Whether one point set has this labeling."""
        wanted = bits.pack(labels)
        return any((chunk.words == wanted).all(1).any() for chunk in self.chunks(points))

    def missing(self, points: Points) -> Tensor:
        """A labeling that one point set lacks, given that it is not shattered."""
        length = int(min(points.n, self.vc_bound().value + 1))
        words = self.collected(points[:, :length]).words
        # Among the first count + 1 codes one is absent.
        codes = words[~words[:, 1:].any(1), 0]
        seen = torch.zeros(len(words) + 1, dtype=torch.bool, device=points.device)
        seen[codes[(codes >= 0) & (codes < len(seen))]] = True
        absent = words.new_zeros(bits.word_count(points.n))
        absent[0] = seen.byte().argmin()
        return bits.unpack(absent, points.n)

    def heaviest(self, points: Points, weights: Tensor) -> Tensor:
        """For whole-numbered float64 ``weights`` (sets, weightings, n), the labelings that hold the most weight."""
        if self.growth_bound(points.n).value > 2**20:
            require_feasible(self.estimate_count(points[:1]) * points.n, points.n)
        return heaviest_listed(self.chunks(points), weights)

    def members(self, points: Points, labels: Tensor) -> Predictors:
        """A hypothesis for each set, given labels (sets, n) that the class is known to have."""
        found = [self.realize(points[index : index + 1], row) for index, row in enumerate(labels)]
        if any(member is None for member in found):
            raise ValueError(f"{type(self).__name__}.realize found no member for a labeling that the class lists")
        return Separate([member for member in found if member is not None])

    def search(self, points: Points, wanted: Tensor | None, seed: int) -> Iterator[Hypothesis]:
        """For a class with no exact method: members that may give one set new labelings, or those ``wanted``."""
        raise NotImplementedError

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in vars(self).items() if not name.startswith("_"))
        return f"{type(self).__name__}({settings})"


class NoExactMethod(ValueError):
    """The labelings of these points cannot be listed exactly."""

    def __init__(self, why: str) -> None:
        super().__init__(f"{why}; shattering.search finds labelings and verifies each")


def split_conflict(points: Points) -> Tensor | None:
    """For one set with a repeated point, a labeling that parts the copies, which no class has."""
    identities = points.identities()[0]
    repeated = (identities.bincount()[identities] > 1).nonzero()
    return torch.arange(points.n, device=points.device) == repeated[0, 0] if len(repeated) else None
