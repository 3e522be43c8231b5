"""A kernel on the training inputs, evaluated a tile at a time so that no n × n temporary exists."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import pairwise
from typing import Self

import torch
from gpytorch import kernels, settings
from torch import Tensor, nn

from torchlt import linalg
from torchlt._elementwise import is_eager
from torchlt.gp._kernels.calls import WrongShape, can_be_replicated, is_altered, replica, smooth_replica
from torchlt.gp._kernels.calls import evaluate as evaluate
from torchlt.gp._kernels.factors import Slope

RowBlocks = Iterable[tuple[slice, Tensor]]
"""A symmetric matrix as blocks of rows, each as far as the end of its diagonal block."""

# These look at all the points together, or keep caches in eval mode.
_WHOLE_SET_KERNELS = (kernels.InducingPointKernel, kernels.GridKernel)
_CARD_TILE_SIZE = 2**25
_NARROWEST_TILE = 128
_NARROWEST_BAND = 32
_PROBED_POINTS = 12
_KEPT_GRAPH_BYTES = 2**26
_TILE_GRAPH_BYTES = 2**23


class Covariance(ABC):
    """The matrix k(x, x), as a function of ``inputs``. Nothing here builds a graph unless it says so."""

    inputs: Sequence[Tensor]
    x: Tensor
    batch_shape: torch.Size
    tile_size = 2**17
    """Entries for one evaluation on a CPU, where its temporaries should stay in cache."""

    @property
    def n(self) -> int:
        return self.x.shape[-2]

    @abstractmethod
    def tile(self, rows: slice, columns: slice) -> Tensor: ...

    def write_tile_(self, out: Tensor, rows: slice, columns: slice) -> None:
        out.copy_(self.tile(rows, columns))

    @abstractmethod
    def add_gradients(self, rows: slice, columns: slice, upstream: Tensor, totals: Sequence[Tensor | None]) -> None:
        """Add a tile's share of the gradients to ``totals``, which follow ``inputs``. It may change ``upstream``."""

    @abstractmethod
    def cross(self, new: Tensor) -> Tensor:
        """k(x, new), differentiable in ``new``."""

    @abstractmethod
    def prior(self, new: Tensor, full: bool) -> Tensor:
        """k(new, new) or its diagonal, differentiable in ``new``."""

    @property
    def tile_entries(self) -> int:
        return _CARD_TILE_SIZE if self.x.is_cuda else self.tile_size

    def tile_width(self, rows: slice) -> int:
        return max(_NARROWEST_TILE, self.tile_entries // max(1, (rows.stop - rows.start) * self.batch_shape.numel()))

    def tiles(self, rows: slice) -> Iterable[slice]:
        """The columns of a block of rows: those before the diagonal in pieces, then the diagonal block."""
        width = self.tile_width(rows)
        yield from (slice(first, min(first + width, rows.start)) for first in range(0, rows.start, width))
        yield rows

    def splits_batch(self) -> bool:
        """Whether it has `part` and `totals_of_part`."""
        return False

    def part(self, blocks: slice) -> Self:
        """The covariance of some of the last batch dimension, for its tiles alone."""
        raise NotImplementedError

    def totals_of_part(self, totals: Sequence[Tensor | None], blocks: slice) -> Sequence[Tensor | None]:
        raise NotImplementedError

    def _parts(self, rows: slice) -> Iterator[tuple[slice, slice | None, Self]]:
        """A block of rows in bands, each for some of the batch.

        A large batch makes narrow bands worth their calls, and they skip most of what lies above the diagonal.
        """
        count = self.batch_shape[-1] if self.batch_shape else 1
        size = self.batch_shape.numel()
        if count <= 1 or size * (rows.stop - rows.start) * rows.stop <= self.tile_entries or not self.splits_batch():
            yield rows, None, self
            return
        height = max(_NARROWEST_BAND, math.isqrt(self.tile_entries // size))
        for band in even_slices(rows.start, rows.stop, height):
            entries = size * (band.stop - band.start) * band.stop
            for blocks in even_slices(0, count, max(1, count * self.tile_entries // entries)):
                yield band, blocks, self.part(blocks)

    @torch.no_grad()
    def fill_(self, matrix: Tensor) -> None:
        """Write the lower triangle and the diagonal blocks."""
        for rows in linalg.row_blocks(self.n, matrix.device):
            for band, blocks, part in self._parts(rows):
                own = some_blocks(matrix, blocks)
                for columns in part.tiles(band):
                    part.write_tile_(own[..., band, columns], band, columns)
                if band.start > rows.start:
                    earlier = slice(rows.start, band.start)
                    own[..., earlier, band] = own[..., band, earlier].mT

    def times(self, right: Tensor) -> Tensor:
        """The product with (..., n, k)."""
        return self._products(lambda part, rows, columns: [Slope(0, part.tile(rows, columns), 1.0)], {0: right})[0]

    def change_times(self, right: Tensor) -> Callable[["Covariance"], Tensor]:
        """A function from the covariance at nearby hyperparameters to (its matrix − this one) · right."""
        product = self.times(right)
        return lambda moved: moved.times(right) - product

    @torch.no_grad()
    def _products(
        self, tiles_at: Callable[[Self, slice, slice], Iterable[Slope]], rights: Mapping[int, Tensor]
    ) -> dict[int, Tensor]:
        """Some symmetric matrices, given tile by tile, each times the right side of its index."""
        results = {
            index: right.new_zeros(*torch.broadcast_shapes(self.batch_shape, right.shape[:-2]), *right.shape[-2:])
            for index, right in rights.items()
        }
        for rows in linalg.row_blocks(self.n, self.x.device):
            for band, blocks, part in self._parts(rows):
                for columns in part.tiles(band):
                    mirrored = _before_diagonal(band, columns)
                    for index, tile, coefficient in tiles_at(part, band, columns):
                        right = some_blocks(rights[index], blocks)
                        result = some_blocks(results[index], blocks)
                        result[..., band, :].add_(coefficient * (tile @ right[..., columns, :]))
                        if mirrored:
                            above = right[..., band, :].mT @ tile[..., :mirrored]
                            result.narrow(-2, columns.start, mirrored).add_(coefficient * above.mT)
        return results

    @torch.no_grad()
    def gradients(self, upstream: RowBlocks, wanted: Sequence[bool]) -> list[Tensor | None]:
        """The gradients to ``inputs`` of Σ upstream ⊙ k(x, x), for a symmetric upstream."""
        totals = [torch.zeros_like(tensor) if want else None for tensor, want in zip(self.inputs, wanted, strict=True)]
        for rows, block in upstream:
            if not any(wanted):
                continue
            block = block.sum_to_size(*self.batch_shape, *block.shape[-2:])
            for band, blocks, part in self._parts(rows):
                own_totals = totals if blocks is None else self.totals_of_part(totals, blocks)
                own = some_blocks(block, blocks).narrow(-2, band.start - rows.start, band.stop - band.start)
                for columns in part.tiles(band):
                    counts = block.new_ones(columns.stop - columns.start)
                    counts[: _before_diagonal(band, columns)].fill_(2)  # these stand for their mirror images too
                    part.add_gradients(band, columns, own[..., columns] * counts, own_totals)
        return totals


def even_slices(start: int, stop: int, longest: int) -> list[slice]:
    """As few as cover the range, of about one length."""
    count = max(1, math.ceil((stop - start) / longest))
    edges = [start + (stop - start) * number // count for number in range(count + 1)]
    return [slice(*pair) for pair in pairwise(edges)]


def some_blocks(matrices: Tensor, blocks: slice | None) -> Tensor:
    """A slice of the last batch dimension, unless the matrices are broadcast along it."""
    if blocks is None or matrices.ndim < 3 or matrices.shape[-3] == 1:
        return matrices
    return matrices[..., blocks, :, :]


def _before_diagonal(rows: slice, columns: slice) -> int:
    """How many of a tile's columns come before the diagonal block."""
    return int(max(0, min(columns.stop, rows.start) - columns.start))


class General(Covariance):
    """Any kernel whose entries depend on their two points alone. Gradients evaluate again the tiles not kept.

    It holds copies of the parameters, since by the backward pass the kernel may have others.
    """

    def __init__(self, kernel: kernels.Kernel, x: Tensor) -> None:
        self.x = x.detach()
        with torch.no_grad():  # some kernels make their buffers at the first call
            self.batch_shape = _broadcast(x, evaluate(kernel, self.x[..., :1, :], self.x[..., :1, :]))
        self.copies = {parameter: parameter.detach().clone() for parameter in kernel.parameters()}
        self.inputs = [x, *self.copies]
        self.kernel = replica(kernel, self.copies)
        self._graphs: dict[Hashable, tuple[Tensor, Tensor]] = {}
        self._graph_entries = 0
        self._first_block = 0

    def keep_graphs(self) -> None:
        """Have `fill_` keep as many tiles' graphs as fit in a little memory, since gradients are likely to follow."""
        few = slice(_NARROWEST_BAND)
        sizes = {}

        def measure(saved: Tensor) -> Tensor:
            sizes[saved.untyped_storage().data_ptr()] = saved.untyped_storage().nbytes()
            return saved.detach()

        with torch.autograd.graph.saved_tensors_hooks(measure, lambda saved: saved):
            tile = self._with_graph(few, few)[0]
        entry_bytes = tile.element_size() + sum(sizes.values()) // tile.numel()
        self._graph_entries = _KEPT_GRAPH_BYTES // entry_bytes
        self.tile_size = min(self.tile_size, _TILE_GRAPH_BYTES // entry_bytes)

    def has_other_inputs(self) -> bool:
        """Whether it uses a tensor that needs gradients and is not among `inputs`, as from a network in a closure."""
        few = slice(_PROBED_POINTS)
        with torch.enable_grad():
            return self.tile(few, few).requires_grad

    def splits_batch(self) -> bool:
        """Not if the kernel might hold something for each block."""
        state = [*self.kernel.parameters(), *self.kernel.buffers()]
        count = self.batch_shape[-1]
        return self.x.shape[:-2] == self.batch_shape and not any(count in tensor.shape[:-1] for tensor in state)

    def part(self, blocks: slice) -> Self:
        part = copy.copy(self)
        part.x = some_blocks(self.x, blocks)
        part.batch_shape = part.x.shape[:-2]
        part._first_block = blocks.start
        return part

    def totals_of_part(self, totals: Sequence[Tensor | None], blocks: slice) -> Sequence[Tensor | None]:
        return [None if totals[0] is None else some_blocks(totals[0], blocks), *totals[1:]]

    def tile(self, rows: slice, columns: slice) -> Tensor:
        return evaluate(self.kernel, self.x[..., rows, :], self.x[..., columns, :])

    def write_tile_(self, out: Tensor, rows: slice, columns: slice) -> None:
        if out.numel() + sum(tile.numel() for tile, _ in self._graphs.values()) > self._graph_entries:
            out.copy_(self.tile(rows, columns))
            return
        tile, x = self._with_graph(rows, columns)
        self._graphs[self._place(rows, columns)] = (tile, x)
        out.copy_(tile)

    def add_gradients(self, rows: slice, columns: slice, upstream: Tensor, totals: Sequence[Tensor | None]) -> None:
        kept = self._graphs.pop(self._place(rows, columns), None)
        tile, x = kept or self._with_graph(rows, columns)
        pairs = zip([x, *self.copies.values()], totals, strict=True)
        wanted = {leaf: total for leaf, total in pairs if total is not None}
        if tile.requires_grad:
            with _requiring_gradients(wanted):
                weights = upstream.sum_to_size(tile.shape)
                gradients = torch.autograd.grad(tile, list(wanted), weights, materialize_grads=True)
            torch._foreach_add_(list(wanted.values()), gradients)

    def _with_graph(self, rows: slice, columns: slice) -> tuple[Tensor, Tensor]:
        """A tile, and the leaf that stands for x in its graph."""
        x = self.x.detach()
        pairs = zip([x, *self.copies.values()], self.inputs, strict=True)
        with _requiring_gradients([leaf for leaf, original in pairs if original.requires_grad]):
            first, second = x[..., rows, :], x[..., columns, :]
            if x.requires_grad and rows != columns and first.shape == second.shape:  # rows may repeat
                return evaluate(self.kernel, first, _unlike(second))[..., :-1], x
            return evaluate(self.kernel, first, second), x

    def _place(self, rows: slice, columns: slice) -> Hashable:
        return self._first_block, self.batch_shape, rows.start, rows.stop, columns.start, columns.stop

    def cross(self, new: Tensor) -> Tensor:
        count = new.shape[-2]
        step = max(_NARROWEST_TILE, self.tile_entries // max(1, count * self.batch_shape.numel()))
        pieces = self.x.split(step, -2)
        if any(piece.shape[-2] == count for piece in pieces):
            new = _unlike(new)
            return torch.cat([self._at(piece, new)[..., :count] for piece in pieces], -2)
        return torch.cat([self._at(piece, new) for piece in pieces], -2)

    def prior(self, new: Tensor, full: bool) -> Tensor:
        if full:
            return self._at(new, new)
        # A kernel's own diag=True is often missing, and is misread when the batch is as long as the data.
        pieces = new.split(_NARROWEST_TILE, -2)
        return torch.cat([self._at(piece, piece).diagonal(dim1=-2, dim2=-1) for piece in pieces], -1)

    def _at(self, first: Tensor, new: Tensor) -> Tensor:
        if not _is_differentiated(new):
            return evaluate(self.kernel, first, new)
        with settings.trace_mode(True):
            return evaluate(self._smooth_kernel, first, new)

    @cached_property
    def _smooth_kernel(self) -> kernels.Kernel:
        return smooth_replica(self.kernel)


class Whole(Covariance):
    """One evaluation with its graph, in n² memory: for a small problem, or a kernel that must see all the points."""

    def __init__(self, kernel: kernels.Kernel, x: Tensor) -> None:
        self.kernel = kernel
        self.x = x.detach()
        matrix = _evaluate_whole(kernel, x)
        self.batch_shape = _broadcast(x, matrix)
        self.inputs = [matrix.expand(*self.batch_shape, -1, -1)]

    def require_repeatable(self) -> None:
        """Predictions evaluate the kernel again, and are right only if it is the same function then."""
        if all(map(is_known, self.kernel.modules())):
            return
        matrix = self.inputs[0]
        if ((_evaluate_whole(self.kernel, self.x) - matrix).abs() > 1e-6 * matrix.abs().max()).any():
            raise ValueError(
                f"{type(self.kernel).__name__} gives a different matrix at each call, so it defines no Gaussian "
                "process; if it has dropout, call .eval() on it, and keep other random numbers in a buffer"
            )

    def tile(self, rows: slice, columns: slice) -> Tensor:
        return self.inputs[0].detach()[..., rows, columns]

    def add_gradients(self, rows: slice, columns: slice, upstream: Tensor, totals: Sequence[Tensor | None]) -> None:
        if totals[0] is not None:
            totals[0][..., rows, columns] = upstream

    def cross(self, new: Tensor) -> Tensor:
        return self._jointly(new)[..., : self.n, self.n :]

    def prior(self, new: Tensor, full: bool) -> Tensor:
        corner = self._jointly(new)[..., self.n :, self.n :]
        return corner if full else corner.diagonal(dim1=-2, dim2=-1)

    def _jointly(self, new: Tensor) -> Tensor:
        batch = _broadcast(self.x, new)
        points = torch.cat([part.expand(*batch, -1, -1) for part in (self.x, new)], -2)
        if not _is_differentiated(new):
            return _evaluate_whole(self.kernel, points)
        with settings.trace_mode(True):
            return _evaluate_whole(smooth_replica(self.kernel), points)


def _evaluate_whole(kernel: kernels.Kernel, x: Tensor) -> Tensor:
    # Inducing points are read as in eval mode, with the exact diagonal: else variances vanish far from them.
    modes = {part: part.training for part in kernel.modules() if isinstance(part, _WHOLE_SET_KERNELS)}
    try:
        for part in modes:
            part.training = isinstance(part, kernels.GridKernel)
            part._clear_cache()
        return evaluate(kernel, x, x)
    finally:
        for part, training in modes.items():
            part.training = training
            part._clear_cache()


def _unlike(points: Tensor) -> Tensor:
    """With one point more. Given two equal sets, gpytorch reads only the first, and loses the second's derivative."""
    return torch.cat([points, points[..., :1, :]], -2)


def _broadcast(first: Tensor, second: Tensor) -> torch.Size:
    return torch.Size(torch.broadcast_shapes(first.shape[:-2], second.shape[:-2]))


def _is_differentiated(new: Tensor) -> bool:
    return (new.requires_grad and torch.is_grad_enabled()) or not is_eager([new])


@contextmanager
def _requiring_gradients(leaves: Iterable[Tensor]) -> Iterator[None]:
    try:
        with torch.enable_grad():
            for leaf in leaves:
                leaf.requires_grad_()
            yield
    finally:
        for leaf in leaves:
            leaf.requires_grad_(False)


def select(kernel: kernels.Kernel, x: Tensor) -> Tensor:
    """The kernel's active columns. Everything else here takes inputs that have been through this."""
    return x if kernel.active_dims is None else x.index_select(-1, kernel.active_dims)


def can_be_tiled(kernel: kernels.Kernel, x: Tensor) -> bool:
    """gpytorch's own kernels are known; a user's is tried on a few points."""
    parts = list(kernel.modules())
    if any(map(_forbids_tiles, parts)) or not can_be_replicated(kernel):
        return False
    if all(map(is_known, parts)):
        return True
    few = x.detach()[..., :_PROBED_POINTS, :]
    middle = few.shape[-2] // 2
    later = few[..., middle:, :]
    earlier = few[..., : max(1, middle), :]
    try:
        with torch.no_grad():
            whole = evaluate(kernel, few, few)
            tiled = torch.cat([evaluate(kernel, later, later), evaluate(kernel, later, earlier)], -1)
    except (WrongShape, RuntimeError):  # it may need all the points; if not, it will fail again on them
        return False
    expected = torch.cat([whole[..., middle:, middle:], whole[..., middle:, : earlier.shape[-2]]], -1)
    leeway = 1e-7 * expected.abs() + 1e-12 * whole.abs().max()
    return bool(((tiled - expected).abs() <= leeway).all())


def _forbids_tiles(part: nn.Module) -> bool:
    if isinstance(part, nn.modules.dropout._DropoutNd):  # a few points might all escape it
        return part.training and part.p > 0
    return isinstance(part, (*_WHOLE_SET_KERNELS, nn.modules.batchnorm._BatchNorm))


def is_known(part: nn.Module) -> bool:
    is_default_transform = type(part) is nn.Softplus  # of gpytorch's constraints
    is_stock = is_default_transform or type(part).__module__.startswith(("gpytorch.", "torch.nn.modules.container"))
    return is_stock and not is_altered(part)
