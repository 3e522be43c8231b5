"""Unions of a set from each of two classes."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from torchlt._core.inputs import TensorLike
from torchlt._geometry import bits
from torchlt._geometry.chunks import Chunk, deduplicate, pairs
from torchlt._geometry.points import Points
from torchlt.hypotheses._base import Bound, Hypothesis, HypothesisClass
from torchlt.hypotheses._finite import Finite


@dataclass(frozen=True)
class SetUnion(Hypothesis):
    """The points in either of two hypotheses."""

    a: Hypothesis
    b: Hypothesis

    @property
    def dim(self) -> int | None:
        return self.a.dim or self.b.dim

    def contains(self, points: Points) -> Tensor:
        return self.a.contains(points) | self.b.contains(points)


class Union(HypothesisClass):
    """The sets A ∪ B, with A from the class ``a`` and B from ``b``."""

    def __init__(self, a: HypothesisClass, b: HypothesisClass) -> None:
        for part in (a, b):
            if not isinstance(part, HypothesisClass):
                raise TypeError(f"Union takes two hypothesis classes, such as Intervals(), got {part!r}")
        if a.dim and b.dim and a.dim != b.dim:
            raise ValueError(f"the classes of a Union must share a dimension, got {a.dim} and {b.dim}")
        self.a, self.b, self.dim = a, b, a.dim or b.dim
        self.order_only, self.has_empty_set = a.order_only and b.order_only, a.has_empty_set and b.has_empty_set
        self._shatterer = next((one for one, other in ((a, b), (b, a)) if one.infinite and other.has_empty_set), None)
        self.infinite = self._shatterer is not None
        # With a matrix in the union, points can only be its columns.
        domains = [part._domain if isinstance(part, Union) else part for part in (a, b)]
        matrices = [domain for domain in domains if isinstance(domain, Finite)]
        self._domain: Finite | None = min(matrices, key=lambda matrix: matrix.columns, default=None)

    def __repr__(self) -> str:
        return f"Union({self.a!r}, {self.b!r})"

    def check(self, points: Points) -> None:
        self.a.check(points)
        self.b.check(points)

    def growth_bound(self, n: int) -> Bound:
        return min(self._product_bound(n), super().growth_bound(n))

    def _product_bound(self, n: int) -> Bound:
        return Bound(
            self.a.growth_bound(n).value * self.b.growth_bound(n).value, "the product of the two growth bounds"
        )

    def vc_bound(self) -> Bound:
        if self._shatterer is not None:
            return self._shatterer.vc_bound()
        if math.inf in (self.a.vc_bound().value, self.b.vc_bound().value):
            return super().vc_bound()
        unshattered = next(n for n in itertools.count() if self._product_bound(n).value < 1 << n)
        return Bound(unshattered - 1, self._product_bound(0).reason)

    def best_points(self, n: int) -> TensorLike | None:
        if self._shatterer is None or self._shatterer.dim is None:
            return (
                torch.arange(n, device="cpu")[:, None].expand(n, self.dim or 1)
                if self.infinite
                else super().best_points(n)
            )
        return self._shatterer.best_points(n)

    def all_point_sets(self, n: int, device: torch.device) -> tuple[int, Iterable[Tensor]] | None:
        return self._domain.all_point_sets(n, device) if self._domain else super().all_point_sets(n, device)

    def random_points(self, sets: int, n: int, device: torch.device) -> Tensor:
        return self._domain.random_points(sets, n, device) if self._domain else super().random_points(sets, n, device)

    def chunks(self, points: Points) -> Iterator[Chunk]:
        for batch in torch.arange(len(points), device=points.device).split(2**10):
            both = pairs(self.a.collected(points[batch]), self.b.collected(points[batch]))
            chunk = deduplicate(Chunk.of_owners(owners, a | b) for owners, a, b in both)
            yield chunk._replace(sets=batch[chunk.sets])

    def estimate_count(self, points: Points) -> float:
        return max(self.a.estimate_count(points), self.b.estimate_count(points))

    def is_shattered(self, points: Points) -> Tensor:
        shattered = torch.zeros(len(points), dtype=torch.bool, device=points.device)
        if self._shatterer is not None:
            shattered = self._shatterer.is_shattered(points)
        if not shattered.all():
            shattered[~shattered] = super().is_shattered(points[~shattered])
        return shattered

    def realize(self, points: Points, labels: Tensor) -> Hypothesis | None:
        if self._shatterer is not None or points.n == 0:  # one class alone may do, with nothing to list
            shares = (labels, torch.zeros_like(labels))
            if whole := self._joined(points, *(shares if self._shatterer is self.a else shares[::-1])):
                return whole
        wanted = bits.pack(labels)
        within = [
            words[~(words & ~wanted).any(1)] for words in (part.collected(points).words for part in (self.a, self.b))
        ]
        index = torch.zeros(1, dtype=torch.int64, device=points.device)
        for _, a, b in pairs(*(Chunk.of_block(index, words[None]) for words in within)):
            if len(match := ((a | b) == wanted).all(1).nonzero()):
                return self._joined(points, *(bits.unpack(words[match[0, 0]], points.n) for words in (a, b)))
        return None

    def _joined(self, points: Points, in_a: Tensor, in_b: Tensor) -> Hypothesis | None:
        first, second = self.a.realize(points, in_a), self.b.realize(points, in_b)
        return first and second and SetUnion(first, second)
