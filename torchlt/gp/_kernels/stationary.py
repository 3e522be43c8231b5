"""RBF and Matérn kernels, scaled or not, with their gradients in closed form."""

import copy
import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from gpytorch import kernels
from torch import Tensor

from torchlt import linalg
from torchlt._core import fusion
from torchlt.gp._kernels.covariance import Covariance, General, Whole, can_be_tiled

RBF = 0
"""The order of the RBF kernel. A Matérn kernel's is 2ν."""
_NEAR = 2.0**10  # out to this squared distance from the centre, expanding ‖a − b‖² loses under 1e-12
_MOST_DIFFERENCES = 2**22  # a card forms this many in about the time of a few launches


def covariance_of(kernel: kernels.Kernel, x: Tensor) -> Covariance:
    """The fastest right way to evaluate a kernel on its active columns ``x``."""
    if has_closed_form(kernel, x) and (base := stationary_base(kernel)) is not None:
        return Stationary(kernel, base, x)
    return General(kernel, x) if can_be_tiled(kernel, x) else Whole(kernel, x)


def has_closed_form(kernel: kernels.Kernel, x: Tensor) -> bool:
    """Whether the kernel, on its active columns ``x``, is known to be a formula that is evaluated here."""
    base = stationary_base(kernel)
    if base is None or base.lengthscale.shape[-1] not in (1, x.shape[-1]):
        return False
    return not any(part._forward_hooks or part._forward_pre_hooks or "forward" in vars(part) for part in (kernel, base))


def stationary_base(kernel: kernels.Kernel) -> kernels.Kernel | None:
    base = kernel.base_kernel if type(kernel) is kernels.ScaleKernel else kernel
    known = type(base) is kernels.RBFKernel or (type(base) is kernels.MaternKernel and base.nu in (0.5, 1.5, 2.5))
    return base if known else None


def profile(squares: Tensor, order: int, with_slope: bool) -> tuple[Tensor, Tensor | None]:
    """The kernel at squared distances, which it overwrites, and minus its derivative in them."""
    if order == RBF:
        value = squares.neg_().clamp_(min=-200).exp_()  # denormal numbers slow every later step
        return value, value
    distance = squares.sqrt_().clamp_(max=200)
    decay = distance.neg().exp_()
    if order == 1:
        return decay, (decay / (2 * distance)).masked_fill_(distance == 0, 0.0) if with_slope else None
    linear = torch.addcmul(decay, decay, distance)
    if order == 3:
        return linear, decay.mul_(0.5) if with_slope else None
    value = torch.addcmul(linear, decay.mul_(distance), distance, value=1 / 3, out=decay)
    return value, linear.mul_(1 / 6) if with_slope else None


class Stationary(Covariance):
    """Its inputs are the points in units of the lengthscales, and the variance."""

    tile_size = 2**18

    def __init__(self, kernel: kernels.Kernel, base: kernels.Kernel, x: Tensor) -> None:
        self.order = RBF if type(base) is kernels.RBFKernel else int(2 * base.nu)
        self.batch_shape = torch.broadcast_shapes(x.shape[:-2], kernel.batch_shape)
        self.centre = x.detach().mean(-2, keepdim=True)
        unit = base.lengthscale.to(x.dtype) / math.sqrt(self.order or 0.5)
        z = ((x - self.centre) / unit).expand(*self.batch_shape, -1, -1)
        variance = x.new_ones(()) if base is kernel else kernel.outputscale.to(x.dtype)
        self.inputs = [z, variance.expand(self.batch_shape)[..., None, None]]
        self.x, self.variance, self.unit = z.detach(), self.inputs[1].detach(), unit.detach()

    @cached_property
    def expands(self) -> bool:
        """Whether ‖a − b‖² may be expanded into products. On a card, asking costs a wait."""
        # The Matérn-1/2 kernel takes a square root at 0, which would turn an error of 1e-16 into 1e-8.
        return self.order != 1 and self.x.shape[-1] > 1 and bool(self.x.square().sum(-1).max() <= _NEAR)

    def tile(self, rows: slice, columns: slice) -> Tensor:
        return self._between(self.x[..., rows, :], self.x[..., columns, :], False)[0].mul_(self.variance)

    def add_gradients(self, rows: slice, columns: slice, upstream: Tensor, totals: Sequence[Tensor | None]) -> None:
        first, second = self.x[..., rows, :], self.x[..., columns, :]
        value, slope = self._between(first, second, totals[0] is not None)
        if totals[1] is not None:
            totals[1].add_(upstream.flatten(-2)[..., None, :] @ value.flatten(-2)[..., None])
        if totals[0] is not None and slope is not None:
            pulls = self._pulls(first, second, upstream.mul_(slope))
            totals[0][..., rows, :].addcmul_(pulls[0], self.variance, value=2)
            totals[0][..., columns, :].addcmul_(pulls[1], self.variance, value=2)

    def change_times(self, right: Tensor) -> Callable[[Covariance], Tensor]:
        """To first order, from one pass: Σⱼ slopeᵢⱼ (zᵢ − zⱼ)² rightⱼ along each axis expands into three products."""
        z = self.x[..., None, :]
        powers = torch.cat([torch.ones_like(z[..., :1]), z, z.square()], -1) * right[..., None]
        values, sums = self._products(
            lambda rows, columns: self._between(self.x[..., rows, :], self.x[..., columns, :], True),
            [right, powers.flatten(-2)],
        )
        plain, linear, square = sums.unflatten(-1, powers.shape[-2:]).split([1, z.shape[-1], z.shape[-1]], -1)
        by_axis, variance = z.square() * plain - 2 * z * linear + square, self.variance.clone()

        def change(moved: Any) -> Tensor:
            growth = (self.unit / moved.unit).square() - 1
            result: Tensor = (moved.variance - variance) * values - variance * (by_axis * growth[..., None, :]).sum(-1)
            return result

        return change

    def cross(self, new: Tensor) -> Tensor:
        return self._differentiable(self.x, (new - self.centre) / self.unit)

    def prior(self, new: Tensor, full: bool) -> Tensor:
        if full:
            z, direct = (new - self.centre) / self.unit, copy.copy(self)
            direct.expands = False  # new points can be near one another and far from the centre
            return direct._differentiable(z, z)
        return self.variance[..., 0].expand(*self.batch_shape, new.shape[-2])

    def _differentiable(self, first: Tensor, second: Tensor) -> Tensor:
        batch = torch.broadcast_shapes(self.batch_shape, second.shape[:-2])
        first, second = first.expand(*batch, -1, -1), second.expand(*batch, -1, -1)
        result = first.new_empty(*batch, first.shape[-2], second.shape[-2])
        step = max(16, (2**25 if first.is_cuda else self.tile_size) // max(1, result[..., 0, :].numel()))
        with torch.no_grad():
            for part, out in zip(first.split(step, -2), result.split(step, -2), strict=True):
                torch.mul(self._between(part, second, False)[0], self.variance, out=out)
        if second.requires_grad:
            result = _WithSlopes.apply(self, result, first, second)
        return result

    def _between(self, first: Tensor, second: Tensor, with_slope: bool) -> tuple[Tensor, Tensor | None]:
        if fusion.runs_on(first.device) and first.shape[-1] <= 64 and second.numel():
            from torchlt.gp._kernels.stationary_fused import profile_between

            return profile_between(first, second, self.order, with_slope)
        if self.expands:  # a new point far from the centre is far from all these, and so its error does not count
            squares = torch.add(first.square().sum(-1)[..., None], second.square().sum(-1)[..., None, :])
            linalg.subtract_product_(squares, 2 * first, second.mT)
            return profile(squares.clamp_(min=0), self.order, with_slope)
        squares = (first[..., :1] - second[..., None, :, 0]).square_()
        for axis in range(1, first.shape[-1]):
            difference = first[..., axis, None] - second[..., None, :, axis]
            squares.addcmul_(difference, difference)
        return profile(squares, self.order, with_slope)

    def _pulls(self, first: Tensor, second: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Σⱼ wᵢⱼ (bⱼ − aᵢ) for each a, and Σᵢ wᵢⱼ (aᵢ − bⱼ) for each b."""
        if fusion.runs_on(first.device) and weights.numel() * first.shape[-1] <= _MOST_DIFFERENCES:
            pulls = (second[..., None, :, :] - first[..., None, :]).mul_(weights[..., None])
            return pulls.sum(-2), -pulls.sum(-3)
        if self.expands:
            return (
                (weights @ second).addcmul_(first, weights.sum(-1)[..., None], value=-1),
                (first.mT @ weights).mT.addcmul_(second, weights.sum(-2)[..., None], value=-1),
            )
        terms = ((second[..., None, :, axis] - first[..., axis, None]).mul_(weights) for axis in range(first.shape[-1]))
        on_first, on_second = zip(*((term.sum(-1), -term.sum(-2)) for term in terms), strict=True)
        return torch.stack(on_first, -1), torch.stack(on_second, -1)


class _WithSlopes(torch.autograd.Function):
    """Attaches a computed block of the kernel to its two sets of points."""

    @staticmethod
    def forward(ctx: Any, covariance: Stationary, block: Tensor, first: Tensor, second: Tensor) -> Tensor:
        ctx.covariance, ctx.points = covariance, (first.detach(), second.detach())
        return block.view_as(block)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        slope = ctx.covariance._between(*ctx.points, True)[1]
        return None, None, *ctx.covariance._pulls(*ctx.points, upstream * slope * (2 * ctx.covariance.variance))
