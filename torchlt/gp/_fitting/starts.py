"""Where a fit starts. The evidence has several optima, mostly told apart by their lengthscales."""

import math

import torch
from gpytorch import kernels
from torch import Tensor

from torchlt import linalg
from torchlt._core.memory import chunk_length
from torchlt.gp._data import spread, typical_lengthscales
from torchlt.gp._fitting.guide import Guide, Values
from torchlt.gp._kernels.covariance import select

_DISTANCE_KERNELS = (kernels.RBFKernel, kernels.MaternKernel, kernels.RQKernel)
_SPACINGS = 3  # a short lengthscale spans this many gaps between points
_FINEST_ROWS = 500
_SCREEN_NOISE = 0.05  # as a share of the signal
_SLOW = 2.0  # times a typical lengthscale
_CLEAR_GAIN = 2.0  # in nats


def first_starts(kernel: kernels.Kernel, x: Tensor, guide: Guide) -> list[Values]:
    """The present values; the data's own scale; and lengthscales near the spacing of the points."""
    scaled = at_data_scale(kernel, guide)
    base = _distance_kernel(kernel)
    if base is None:
        return [{}, scaled]
    x = select(kernel, x)
    parameter = base.raw_lengthscale
    lengths = _mean_to(typical_lengthscales(x, shared=parameter.shape[-1] == 1), parameter)
    starts = [{}, scaled | {parameter: lengths}]
    shrink = _SPACINGS * min(x.shape[-2], _FINEST_ROWS) ** (-1 / x.shape[-1])
    if shrink < 0.5:
        starts.append(scaled | {parameter: lengths * shrink})
    return starts


def at_data_scale(kernel: kernels.Kernel, guide: Guide) -> Values:
    """The guide's values, with the variance shared among the terms of a sum."""
    values = dict(guide.starts)
    terms = kernel.kernels if isinstance(kernel, kernels.AdditiveKernel) else [kernel]
    for term in terms:
        if isinstance(term, kernels.ScaleKernel):
            values[term.raw_outputscale] = _mean_to(guide.variance / len(terms), term.raw_outputscale)
    return values


@torch.no_grad()
def fast_input_starts(kernel: kernels.Kernel, x: Tensor, guide: Guide, signal: Tensor) -> list[Values]:
    """A start that is fast in one input and slow in the rest, if such a function explains ``signal`` clearly better.

    From a long lengthscale a fast wave looks like noise, and there is no gradient towards it. So each input in turn is
    given a few short ones, under a plain RBF kernel whose evidence costs one factorisation.
    """
    base = _distance_kernel(kernel)
    x = select(kernel, x)
    if base is None or base.raw_lengthscale.shape[-1] == 1 or not base.raw_lengthscale.requires_grad:
        return []
    n, dim = x.shape[-2:]
    typical = typical_lengthscales(x)
    slow = (x - x.mean(-2, keepdim=True)) / (_SLOW * typical)
    # Shares of an input's deviation, by factors of 3 down to a few gaps between points.
    shares = [3.0**-level for level in range(1, max(2, int(math.log(n / _SPACINGS, 3)) + 1))]
    speed_ups = x.new_tensor([_SLOW * math.sqrt(dim) / share for share in shares])
    axes = torch.arange(dim, device=x.device).repeat_interleave(len(shares))
    speed_ups = speed_ups.repeat(dim)

    batch_shape = torch.broadcast_shapes(x.shape[:-2], signal.shape[:-2])
    distances = torch.cdist(slow, slow).square_().expand(*batch_shape, n, n)
    residuals = (signal - signal.mean(-2, keepdim=True)) / spread(signal)
    scores = []
    length = chunk_length(32 * distances.numel(), x.device)
    for some_axes, some_speed_ups in zip(axes.split(length), speed_ups.split(length), strict=True):
        along = (slow.expand(*batch_shape, n, dim)[..., some_axes] * some_speed_ups).movedim(-1, 0)
        scores.append(_screen((along[..., None] - along[..., None, :]).square_() + distances, residuals))
    score, best = torch.cat(scores).max(0)
    usual = torch.maximum(_screen(distances.clone(), residuals), _screen(distances * _SLOW**2, residuals))
    promising = score > usual + _CLEAR_GAIN
    if not promising.any():
        return []

    is_fast = torch.arange(dim, device=x.device) == axes[best][..., None, None]
    lengths = _SLOW * typical / torch.where(is_fast, speed_ups[best][..., None, None], 1.0)
    lengths = torch.where(promising[..., None, None], lengths, typical)  # the others in a batch repeat a start
    return [at_data_scale(kernel, guide) | {base.raw_lengthscale: _mean_to(lengths, base.raw_lengthscale)}]


def _screen(squared_distances: Tensor, residuals: Tensor) -> Tensor:
    """The log evidence at the best signal variance, less a constant. The distances are overwritten."""
    matrix = squared_distances.mul_(-0.5).clamp_(min=-40).exp_()  # denormal numbers are slow
    matrix.diagonal(dim1=-2, dim2=-1).add_(_SCREEN_NOISE)
    linalg.factor_(matrix)
    n = residuals.shape[-2]
    squares = linalg.whiten(matrix, residuals).square().sum(-2)
    return -(n * squares.clamp(min=1e-300).log() + linalg.log_determinant(matrix)[..., None]).sum(-1) / 2


def _distance_kernel(kernel: kernels.Kernel) -> kernels.Kernel | None:
    base = kernel.base_kernel if isinstance(kernel, kernels.ScaleKernel) else kernel
    return base if type(base) in _DISTANCE_KERNELS else None


def _mean_to(values: Tensor, parameter: Tensor) -> Tensor:
    """The geometric mean of values over the dimensions that a parameter shares."""
    logarithms = values.log().expand(torch.broadcast_shapes(values.shape, parameter.shape))
    return (logarithms.sum_to_size(parameter.shape) * (parameter.numel() / logarithms.numel())).exp()
