"""A kernel on the training inputs, evaluated a tile at a time so that no n × n temporary exists."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from gpytorch import kernels
from gpytorch.lazy import LazyEvaluatedKernelTensor
from torch import Tensor

from torchlt import linalg

RowBlocks = Iterable[tuple[slice, Tensor]]
"""A symmetric matrix as blocks of rows, each as far as the end of its diagonal block."""

# These look at all the points together, or keep caches in eval mode.
_WHOLE_SET_KERNELS = (kernels.InducingPointKernel, kernels.GridKernel)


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

    @abstractmethod
    def add_gradients(self, rows: slice, columns: slice, upstream: Tensor, totals: Sequence[Tensor | None]) -> None:
        """Add a tile's share of the gradients to ``totals``, which follow ``inputs``. It may change ``upstream``."""

    @abstractmethod
    def cross(self, new: Tensor) -> Tensor:
        """k(x, new), differentiable in ``new``."""

    @abstractmethod
    def prior(self, new: Tensor, full: bool) -> Tensor:
        """k(new, new) or its diagonal, differentiable in ``new``."""

    def tiles(self, rows: slice) -> Iterator[slice]:
        """The columns of a block of rows: those before the diagonal in pieces, then the diagonal block."""
        entries = 2**25 if self.x.is_cuda else self.tile_size
        width = max(128, entries // ((rows.stop - rows.start) * self.batch_shape.numel()))
        yield from (slice(first, min(first + width, rows.start)) for first in range(0, rows.start, width))
        yield rows

    @torch.no_grad()
    def fill_(self, matrix: Tensor) -> None:
        """Write the lower triangle and the diagonal blocks."""
        for rows in linalg.row_blocks(self.n, matrix.device):
            for columns in self.tiles(rows):
                matrix[..., rows, columns] = self.tile(rows, columns)

    def times(self, right: Tensor) -> Tensor:
        """The product with (..., n, k)."""
        return self._products(lambda rows, columns: [self.tile(rows, columns)], [right])[0]

    def change_times(self, right: Tensor) -> Callable[["Covariance"], Tensor]:
        """A function from the covariance at nearby hyperparameters to (its matrix − this one) · right."""
        product = self.times(right)
        return lambda moved: moved.times(right) - product

    @torch.no_grad()
    def _products(self, tiles_at: Callable[[slice, slice], Sequence[Any]], rights: Sequence[Tensor]) -> list[Tensor]:
        """Some symmetric matrices, given tile by tile, each times its own right side."""
        results = [r.new_zeros(*torch.broadcast_shapes(self.batch_shape, r.shape[:-2]), *r.shape[-2:]) for r in rights]
        for rows in linalg.row_blocks(self.n, self.x.device):
            for columns in self.tiles(rows):
                for tile, right, result in zip(tiles_at(rows, columns), rights, results, strict=True):
                    result[..., rows, :] += tile @ right[..., columns, :]
                    if columns != rows:
                        result[..., columns, :] += tile.mT @ right[..., rows, :]
        return results

    def gradients(self, upstream: RowBlocks, wanted: Sequence[bool]) -> list[Tensor | None]:
        """The gradients to ``inputs`` of Σ upstream ⊙ k(x, x), for a symmetric upstream."""
        totals = [torch.zeros_like(tensor) if want else None for tensor, want in zip(self.inputs, wanted, strict=True)]
        for rows, block in upstream:
            if any(wanted):
                block = block.sum_to_size(*self.batch_shape, *block.shape[-2:])
                for columns in self.tiles(rows):
                    self.add_gradients(rows, columns, block[..., columns] * (1 if columns == rows else 2), totals)
        return totals


class General(Covariance):
    """Any kernel whose entries depend on their two points alone. Each tile is evaluated again for gradients."""

    def __init__(self, kernel: kernels.Kernel, x: Tensor) -> None:
        self.inputs, self.x = [x, *kernel.parameters()], x.detach()
        narrow = any(tensor.is_floating_point() and tensor.dtype != x.dtype for tensor in kernel.state_dict().values())
        self.kernel = copy.deepcopy(kernel).to(x.dtype) if narrow else kernel
        self.batch_shape = torch.broadcast_shapes(x.shape[:-2], kernel.batch_shape)

    def tile(self, rows: slice, columns: slice) -> Tensor:
        return evaluate(self.kernel, self.x[..., rows, :], self.x[..., columns, :])

    def add_gradients(self, rows: slice, columns: slice, upstream: Tensor, totals: Sequence[Tensor | None]) -> None:
        with torch.enable_grad():
            x = self.x.detach().requires_grad_(totals[0] is not None)
            tile = evaluate(self.kernel, x[..., rows, :], x[..., columns, :])
        pairs = zip([x, *self.kernel.parameters()], totals, strict=True)
        wanted = {leaf: total for leaf, total in pairs if total is not None}
        if tile.requires_grad:
            gradients = torch.autograd.grad(
                tile, list(wanted), upstream.sum_to_size(tile.shape), materialize_grads=True
            )
            torch._foreach_add_(
                list(wanted.values()), [g.to(t.dtype) for g, t in zip(gradients, wanted.values(), strict=True)]
            )

    def cross(self, new: Tensor) -> Tensor:
        return torch.cat([evaluate(self.kernel, part, new) for part in self.x.split(self._rows_beside(new), -2)], -2)

    def prior(self, new: Tensor, full: bool) -> Tensor:
        if full:
            return evaluate(self.kernel, new, new)
        # A kernel's own diag=True is often missing, and is misread when the batch is as long as the data.
        return torch.cat(
            [evaluate(self.kernel, part, part).diagonal(dim1=-2, dim2=-1) for part in new.split(128, -2)], -1
        )

    def _rows_beside(self, new: Tensor) -> int:
        return max(128, (2**25 if new.is_cuda else self.tile_size) // max(1, new.shape[-2] * self.batch_shape.numel()))


class Whole(Covariance):
    """A kernel that must see all the points at once, such as an inducing-point approximation. It takes n² memory."""

    def __init__(self, kernel: kernels.Kernel, x: Tensor) -> None:
        self.kernel, self.x = kernel, x.detach()
        self.inputs = [self._evaluate(x)]
        self.batch_shape = self.inputs[0].shape[:-2]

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
        batch = torch.broadcast_shapes(self.x.shape[:-2], new.shape[:-2])
        return self._evaluate(torch.cat([part.expand(*batch, -1, -1) for part in (self.x, new)], -2))

    def _evaluate(self, x: Tensor) -> Tensor:
        # Inducing points are read as in eval mode, with the exact diagonal: else variances vanish far from them.
        modes = {part: part.training for part in self.kernel.modules() if isinstance(part, _WHOLE_SET_KERNELS)}
        try:
            for part in modes:
                part.training = isinstance(part, kernels.GridKernel)
                part._clear_cache()
            return evaluate(self.kernel, x, x)
        finally:
            for part, training in modes.items():
                part.training = training
                part._clear_cache()


def select(kernel: kernels.Kernel, x: Tensor) -> Tensor:
    """The kernel's active columns. Everything else here takes inputs that have been through this."""
    return x if kernel.active_dims is None else x.index_select(-1, kernel.active_dims)


def evaluate(kernel: kernels.Kernel, first: Tensor, second: Tensor) -> Tensor:
    batch = torch.broadcast_shapes(first.shape[:-2], second.shape[:-2])
    if first.shape[:-2] != second.shape[:-2]:
        first, second = first.expand(*batch, -1, -1), second.expand(*batch, -1, -1)
    matrix: Tensor = LazyEvaluatedKernelTensor(first, second, kernel=kernel).evaluate_kernel().to_dense()
    return matrix


def can_be_tiled(kernel: kernels.Kernel, x: Tensor) -> bool:
    """gpytorch's own kernels are known; a user's is tried on a few points."""
    if any(isinstance(part, (*_WHOLE_SET_KERNELS, torch.nn.modules.batchnorm._BatchNorm)) for part in kernel.modules()):
        return False
    if all(map(_is_known, kernel.modules())):
        return True
    with torch.no_grad():
        few = General(kernel, x[..., :12, :])
        whole, half = few.tile(slice(None), slice(None)), slice(few.n // 2, None)
        before = slice(max(1, few.n // 2))
        tiled = torch.cat([few.tile(half, half), few.tile(half, before)], -1)
        expected = torch.cat([whole[..., half, half], whole[..., half, before]], -1)
        leeway = 1e-7 * expected.abs() + 1e-12 * whole.abs().max()
        return bool(((tiled - expected).abs() <= leeway).all())


def _is_known(part: torch.nn.Module) -> bool:
    is_default_transform = type(part) is torch.nn.Softplus  # of gpytorch's constraints
    return is_default_transform or type(part).__module__.startswith(("gpytorch.", "torch.nn.modules.container"))
