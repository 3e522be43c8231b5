"""Convolutions as products with patches, and pooling.

Images are laid out as (trials, channels, places..., examples). Taking patches then copies long rows, pooling runs along
vectors of examples, and flattening an image for a linear layer is free.
"""

import itertools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchlt._batching.calls import aten
from torchlt._batching.rules.products import product
from torchlt._batching.site import Site, rule
from torchlt._batching.tape import Tape


class _Window(NamedTuple):
    """How a kernel moves over an image. Each field has an entry for each axis."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]

    @staticmethod
    def of(weight: Tensor, *settings: list[int]) -> "_Window":
        kernel = tuple(weight.shape[3:])
        return _Window(kernel, *(tuple(values * len(kernel))[: len(kernel)] for values in map(list, settings)))

    def reach(self) -> list[int]:
        return [(kernel - 1) * dilation for kernel, dilation in zip(self.kernel, self.dilation, strict=True)]

    def inside(self, padded: Tensor) -> Tensor:
        """A padded image without its padding."""
        places = [slice(width, size - width) for width, size in zip(self.padding, padded.shape[2:-1], strict=True)]
        return padded[:, :, *places]

    def padded_zeros(self, like: Tensor, trials: int) -> Tensor:
        places = [size + 2 * width for width, size in zip(self.padding, like.shape[2:-1], strict=True)]
        return like.new_zeros(trials, like.shape[1], *places, like.shape[-1])

    def over(self, padded: Tensor) -> Tensor:
        """A view (trials, channels, taps..., places..., examples) of what each tap meets at each place."""
        axes = len(self.kernel)
        for axis, (reach, stride, dilation) in enumerate(zip(self.reach(), self.stride, self.dilation, strict=True)):
            padded = padded.unfold(2 + axis, reach + 1, stride)[..., ::dilation]
        return padded.movedim(tuple(range(-axes, 0)), tuple(range(2, 2 + axes)))

    def patches(self, image: Tensor) -> Tensor:
        if not any(self.padding):
            return self.over(image.contiguous()).contiguous()
        padded = self.padded_zeros(image, len(image))
        self.inside(padded).copy_(image)
        return self.over(padded).contiguous()


def _by_group(value: Tensor, groups: int, columns: int) -> Tensor:
    """A matrix for each group of each trial."""
    return value.reshape(len(value) * groups, -1, columns)


def _convolved(site: Site, patches: Tensor, weight: Tensor, bias: Tensor | None, groups: int) -> Tensor:
    places = patches.shape[weight.ndim - 1 :]
    if groups > 1:
        patches, weight, bias = site.each(patches), site.each(weight), bias if bias is None else site.each(bias)
    filters = _by_group(weight, groups, weight[0, 0].numel())
    offsets = None if bias is None else _by_group(bias, groups, 1)
    output = product(filters, _by_group(patches, groups, math.prod(places)), offsets)
    return output.view(-1, weight.shape[1], *places)


@rule(aten.convolution.default)
def _convolution(site: Site, x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Any:
    stride, padding, dilation, transposed, _, groups = settings
    if transposed:
        return NotImplemented
    window = _Window.of(weight, stride, padding, dilation)
    patches = window.patches(x.movedim(1, -1))
    if site.is_read_again(0):  # as by a backward pass
        site.memo[id(x), window] = x, patches  # x too, so that its id stays its own
    return _convolved(site, patches, weight, bias, groups).movedim(-1, 1)


@rule(aten.convolution_backward.default)
def _convolution_backward(site: Site, slope: Tensor, x: Tensor, weight: Tensor, _: Any, *settings: Any) -> Any:
    stride, padding, dilation, transposed, _, groups, wanted = settings
    if transposed:
        return NotImplemented
    window = _Window.of(weight, stride, padding, dilation)
    slope = site.each(slope).movedim(1, -1).contiguous()
    columns = slope[0, 0].numel()
    slopes: list[Tensor | None] = [None, None, None]
    if wanted[2]:
        slopes[2] = slope.flatten(2).sum(2)
    if wanted[1]:
        kept = site.memo.get((id(x), window))
        patches = site.each(window.patches(x.movedim(1, -1)) if kept is None else kept[1])
        sums = product(_by_group(slope, groups, columns), _by_group(patches, groups, columns).mT)
        slopes[1] = sums.view(site.trials, *weight.shape[1:])
    if wanted[0]:
        slopes[0] = _input_slope(site, slope, x.movedim(1, -1), site.each(weight), window, groups).movedim(-1, 1)
    # A kernel may return a gradient that nobody asked for.
    return [
        x.new_zeros(1, *recorded.shape) if value is None else value
        for value, recorded in zip(slopes, site.call.result, strict=True)
        if recorded is not None
    ]


def _input_slope(site: Site, slope: Tensor, image: Tensor, weight: Tensor, window: _Window, groups: int) -> Tensor:
    filters = _by_group(weight, groups, weight[0, 0].numel())
    parts = product(filters.mT, _by_group(slope, groups, slope[0, 0].numel()))
    parts = parts.view(site.trials, image.shape[1], *window.kernel, *slope.shape[2:])
    padded = window.padded_zeros(image, site.trials)
    met = window.over(padded)
    for tap in itertools.product(*map(range, window.kernel)):  # taps overlap, so they are added one at a time
        met[:, :, *tap].add_(parts[:, :, *tap])
    return window.inside(padded)


def patch_bytes(tape: Tape) -> int:
    """The memory that one trial's patches take."""
    convolutions = [(call.args[1], call.result) for call in tape.calls if call.op is aten.convolution.default]
    return sum(weight[0].numel() * output[:, 0].nbytes for weight, output in convolutions)


def _as_channels_last(site: Site, value: Tensor) -> Tensor:
    """(trials, examples, channels, height, width) as a channels-last batch, whose channels are the examples."""
    return site.each(value).movedim(1, -1).flatten(0, 1).contiguous().movedim(-1, 1)


@rule(aten.max_pool2d_with_indices.default, aten.max_pool2d_with_indices_backward.default)
@rule(aten.avg_pool2d.default, aten.avg_pool2d_backward.default)
@rule(aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool2d_backward.default)
def _pool(site: Site, *args: Any) -> Any:
    if args[0].ndim != 5:
        return NotImplemented
    result = site.call.op(*(_as_channels_last(site, arg) if isinstance(arg, Tensor) else arg for arg in args))
    results = [result] if isinstance(result, Tensor) else result
    return [value.unflatten(0, (site.trials, -1)).movedim(2, 1) for value in results]
