"""Convex polygons."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torchlt._core.inputs import TensorLike, as_integer
from torchlt._core.memory import chunk_length, require_memory
from torchlt._geometry import bits
from torchlt._geometry.arrangement import integers
from torchlt._geometry.chunks import Chunk, deduplicate, pairs
from torchlt._geometry.points import Points
from torchlt._geometry.tree import Tree
from torchlt.hypotheses._base import Bound, Hypothesis, HypothesisClass
from torchlt.hypotheses._counted import level_sets
from torchlt.hypotheses._halfspaces import Halfspace, Halfspaces
from torchlt.hypotheses._linear import moment_curve

_HALFPLANES = Halfspaces(2)


@dataclass(frozen=True)
class Polygon(Hypothesis):
    """The intersection of closed halfplanes, which may be unbounded."""

    sides: Sequence[Halfspace]

    @property
    def dim(self) -> int:
        return 2

    def contains(self, points: Points) -> Tensor:
        inside = torch.ones(len(points), points.n, dtype=torch.bool, device=points.device)
        for side in self.sides:
            inside &= side.contains(points)
        return inside


class ConvexPolygons(HypothesisClass):
    """Convex polygons in the plane: with any number of sides, or intersections of up to ``sides`` halfplanes."""

    dim, has_empty_set = 2, True

    def __init__(self, sides: int | None = None) -> None:
        self.sides = None if sides is None else as_integer(sides, "sides")

    @property
    def infinite(self) -> bool:  # type: ignore[override]
        return self.sides is None

    def vc_bound(self) -> Bound:
        if self.sides is None:
            return Bound(math.inf, "convex polygons shatter any points in convex position")
        return Bound(
            2 * self.sides + 1, "k halfplanes cannot cut off every other one of 2k + 2 points in convex position"
        )

    def growth_bound(self, n: int) -> Bound:
        return _HALFPLANES.growth_bound(n) if self.sides == 1 else super().growth_bound(n)

    def best_points(self, n: int) -> TensorLike:
        return moment_curve(n, 2)

    def chunks(self, points: Points) -> Iterator[Chunk]:
        # A side can cut off any one point, so n sides are as good as any number.
        if self.sides is not None and self.sides < points.n:
            yield _intersections(_HALFPLANES.collected(points), self.sides)
            return
        set_bytes = 24 * points.n**3
        require_memory(set_bytes, points.device, f"the triangles of {points.n:,} points")
        for batch in torch.arange(len(points), device=points.device).split(chunk_length(set_bytes, points.device)):
            for leaves in _ConvexSubsets(points[batch]).leaves():
                yield Chunk.of_owners(batch[leaves.owners], leaves.members)

    def estimate_count(self, points: Points) -> float:
        if self.sides is not None and self.sides < points.n:
            halfplanes = float(_HALFPLANES.count(points))
            # Each side cuts off a cap of its own, and caps that are apart give different labelings.
            caps = min(self.sides, len(_hull(points)) // 2)
            return max(halfplanes, float(min(math.comb(len(_hull(points)), 2 * caps), 2**1000)))
        return _ConvexSubsets(points[:, :100]).estimate_leaves(256)

    def is_shattered(self, points: Points) -> Tensor:
        fits = points.n <= self.vc_bound().value
        verdicts = [fits and len(_hull(points[index : index + 1])) == points.n for index in range(len(points))]
        return torch.tensor(verdicts, dtype=torch.bool, device=points.device)

    def missing(self, points: Points) -> Tensor:
        hull, labels = _hull(points), torch.zeros(points.n, dtype=torch.bool, device=points.device)
        labels[hull if len(hull) < points.n else hull[::2]] = True
        return labels

    def realize(self, points: Points, labels: Tensor) -> Polygon | None:
        cuts = self._single_cuts(points, labels)
        if cuts is not None and len(cuts) > (self.sides or math.inf):
            cuts = self._fewest_cuts(points, labels)
        return None if cuts is None else Polygon(tuple(cuts))

    def _single_cuts(self, points: Points, labels: Tensor) -> list[Halfspace] | None:
        """Cut off one negative point after another."""
        cuts, left = [], ~labels
        while left.any():
            involved = labels.clone().index_fill_(0, left.nonzero()[0], True)
            cut = _HALFPLANES.realize(points[:, involved], labels[involved])
            if not isinstance(cut, Halfspace):
                return None
            cuts.append(cut)
            left = left & cut.contains(points)[0]
        return cuts

    def _fewest_cuts(self, points: Points, labels: Tensor) -> list[Halfspace] | None:
        rows = bits.unpack(_HALFPLANES.collected(points).words, points.n)
        outside = {frozenset(row.nonzero()[:, 0].tolist()) for row in ~rows[rows[:, labels].all(1)]}
        caps = [cap for cap in outside if not any(cap < other for other in outside)]
        covers: dict[frozenset[int], list[frozenset[int]]] = {frozenset((~labels).nonzero()[:, 0].tolist()): []}
        for _ in range(self.sides or 0):
            covers = {left - cap: [*used, cap] for left, used in covers.items() for cap in caps if min(left) in cap}
            if frozenset() in covers:
                kept = (
                    labels.new_tensor([index not in cap for index in range(points.n)]) for cap in covers[frozenset()]
                )
                return [cut for row in kept if isinstance(cut := _HALFPLANES.realize(points, row), Halfspace)]
        return None


def _intersections(halfplanes: Chunk, sides: int) -> Chunk:
    found = halfplanes
    for _ in range(sides - 1):
        before = len(found.words)
        found = deduplicate(Chunk.of_owners(owners, a & b) for owners, a, b in pairs(found, halfplanes))
        if len(found.words) == before:
            break
    return found


def _hull(points: Points) -> list[int]:
    """The corners of one set's convex hull, in turn, by Andrew's monotone chain."""
    grid = _HALFPLANES.on_grid(points)[0].tolist()
    ordered = sorted({tuple(point): index for index, point in enumerate(grid)}.items())
    corners = []
    for sweep in (ordered, ordered[::-1]):
        chain: list[tuple[tuple[int, ...], int]] = []
        for (x, y), index in sweep:
            while len(chain) > 1:
                (ax, ay), (bx, by) = chain[-2][0], chain[-1][0]
                if (bx - ax) * (y - ay) > (by - ay) * (x - ax):
                    break
                chain.pop()
            chain.append(((x, y), index))
        corners += [index for _, index in chain[:-1]]
    return corners or [index for _, index in ordered]


class _Nodes(NamedTuple):
    owners: Tensor
    members: Tensor
    first: Tensor
    """The least member, once there is one."""


class _ConvexSubsets(Tree[_Nodes]):
    """Decide the distinct points in lexicographic order. Each lies outside the hull of the earlier ones, so it may
    always stay out; it may join if no triangle from the first member, through another, to it holds a point left out."""

    def __init__(self, points: Points) -> None:
        sets, n, device = len(points), points.n, points.device
        identities, index = points.identities(), torch.arange(n, device=device)
        self.depth, self.copies = n, level_sets(identities)
        self.upto = self.copies.cumsum(1)
        # turns[s, a, b, j]: the side of point j from the line through the distinct points a and b.
        turns = torch.empty(sets, n, n, n, dtype=torch.int8, device=device)
        sample = torch.zeros_like(identities).scatter_(1, identities, index.expand(sets, n))
        for group, grid in integers.by_size(2 * _HALFPLANES.on_grid(points).mT, device):  # room for differences
            origins = grid[torch.arange(len(group), device=device)[:, None], :, sample[group]]
            for a in range(n):
                slopes, sides = integers.directions(
                    (grid - origins[:, a, :, None]) / integers.ones(grid)[:, None, None].mul(2)
                )
                slope, side = (values.gather(1, sample[group])[..., None] for values in (slopes[:, 0], sides))
                turns[group, a] = ((slopes - slope).sign() * sides[:, None] * side).char()
        self.left, self.right = bits.pack(turns >= 0), bits.pack(turns <= 0)
        owners = torch.arange(sets, device=device)
        self.roots = _Nodes(owners, torch.zeros_like(self.copies[:, 0]), torch.zeros_like(owners))

    def node_bytes(self, level: int) -> int:
        return 64 * self.copies[0].numel()

    def branches(self, nodes: _Nodes, level: int) -> tuple[Tensor, Tensor]:
        owners, members, first = nodes
        left, right = (
            side[owners, first, :level] & side[owners, :level, level] & side[owners, level, first][:, None]
            for side in (self.left, self.right)
        )
        # A flat triangle comes out as its whole line, of which only the stretch from the first member counts.
        passed = (self.upto[owners, level - 1] ^ self.upto[owners, first]) & ~members
        is_member = bits.is_nonempty(self.copies[owners, :level] & members[:, None])
        blocked = (bits.is_nonempty((left | right) & passed[:, None]) & is_member).any(1)
        joins = ~blocked & bits.is_nonempty(self.copies[owners, level])
        parents, choices = torch.stack([torch.ones_like(joins), joins], 1).nonzero().T
        return parents, choices

    def descend(self, nodes: _Nodes, level: int, parents: Tensor, choices: Tensor) -> _Nodes:
        owners, members, first = (part[parents] for part in nodes)
        first = torch.where(bits.is_nonempty(members), first, level)
        return _Nodes(owners, members | self.copies[owners, level] * choices[:, None], first)
