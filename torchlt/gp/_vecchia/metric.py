"""The distance by which neighbours are chosen, which follows the kernel's lengthscales."""

import math

import torch
from gpytorch import kernels
from torch import Tensor

from torchlt.gp._readers import Reader, readers

_DISTANCE_KERNELS = (kernels.RBFKernel, kernels.MaternKernel, kernels.RQKernel, kernels.PiecewisePolynomialKernel)
_STEPS_TO_AN_OCTAVE = 2
_LEAST_OCTAVE = -20.0


@torch.no_grad()
def weights_for(kernel: kernels.Kernel, spreads: Tensor) -> tuple[float, ...]:
    """A weight for each active column once it is divided by its spread, with the greatest 1.

    They are rounded, so that small changes of the kernel leave the neighbours as they are.
    """
    width = len(spreads)
    active = list(range(width)) if kernel.active_dims is None else kernel.active_dims.flatten().tolist()
    squares = torch.zeros_like(spreads)
    for reader in readers(kernel, max(active) + 1):
        if reader.is_leaf:
            columns = torch.tensor([active.index(position) for position in reader.positions], device=spreads.device)
            squares.index_add_(0, columns, _rates(reader, spreads[columns]).square())
    octaves = (squares.clamp(min=1e-300) / squares.max().clamp(min=1e-300)).log2() / 2
    rounded = (octaves.nan_to_num(0.0).clamp(min=_LEAST_OCTAVE) * _STEPS_TO_AN_OCTAVE).round() / _STEPS_TO_AN_OCTAVE
    return tuple(rounded.exp2().tolist())


def _rates(reader: Reader, spreads: Tensor) -> Tensor:
    """About how many times a function from this kernel changes over one spread of each of its columns."""
    kernel = reader.kernel
    if isinstance(kernel, _DISTANCE_KERNELS) and kernel.lengthscale.numel() in (1, len(spreads)):
        rates: Tensor = spreads / kernel.lengthscale.flatten()
    elif isinstance(kernel, kernels.PeriodicKernel):
        rates = 2 * math.pi * spreads / (kernel.period_length * kernel.lengthscale.sqrt()).flatten()
    else:
        rates = torch.ones_like(spreads)
    return rates
