"""The default kernel, and the weak priors under which it is fitted. Both follow the data's scale."""

import gpytorch
import torch
from torch import Tensor

from torchlt.gp._data import typical_lengthscales
from torchlt.gp._fitting.guide import Guide

P = dict(  # noqa: C408
    centre=0.0, low=1.0, high=1.5, vcentre=0.0, vspread=2.0, a=0.5, b=1.0, common=0.0
)


def default_kernel(x: Tensor, variance: Tensor) -> gpytorch.kernels.Kernel:
    """A scaled Matérn-5/2 kernel with a lengthscale for each input, whose raw parameters are logarithms."""
    batch, kernels = variance.shape, gpytorch.kernels
    base = kernels.MaternKernel(
        2.5, ard_num_dims=x.shape[-1] or None, batch_shape=batch, lengthscale_constraint=positive()
    )
    kernel = kernels.ScaleKernel(base, batch_shape=batch, outputscale_constraint=positive()).to(x)
    with torch.no_grad():
        if x.numel():
            base.raw_lengthscale.copy_(typical_lengthscales(x).log())
        kernel.raw_outputscale.copy_(variance.log())
    return kernel


def positive() -> gpytorch.constraints.Positive:
    return gpytorch.constraints.Positive(transform=torch.exp, inv_transform=torch.log)


def restrain_regression(
    guide: Guide, kernel: gpytorch.kernels.Kernel, x: Tensor, log_noise: Tensor | None, spread: Tensor
) -> None:
    log_lengths = kernel.base_kernel.raw_lengthscale
    centres = typical_lengthscales(x).log()

    def log_prior() -> Tensor:
        z = log_lengths - centres - P["centre"]
        total: Tensor = -(z / torch.where(z > 0, P["high"], P["low"])).square().sum((-2, -1)) / 2
        total = total - ((kernel.raw_outputscale - guide.variance.log() - P["vcentre"]) / P["vspread"]).square() / 2
        if log_noise is not None:
            share = log_noise.reshape(spread.shape) - 2 * spread.log()
            total = total + (P["a"] * share - P["b"] * share.exp()).sum(-1)
        return total

    guide.log_prior = log_prior
    guide.stiffness[log_lengths] = 0.5


_MOST_CLASS_VARIANCE = 25.0


def restrain_laplace(guide: Guide, kernel: gpytorch.kernels.Kernel, x: Tensor) -> None:
    """Free maximisation of the Laplace evidence can ruin the probabilities, so the signal variance has a ceiling.

    Each log lengthscale has a standard normal prior about its start.
    """
    log_lengths = kernel.base_kernel.raw_lengthscale
    centres = typical_lengthscales(x).log()
    guide.log_prior = lambda: -(log_lengths - centres).square().sum((-2, -1)) / 2
    guide.ceilings[kernel.raw_outputscale] = x.new_full((), _MOST_CLASS_VARIANCE)
    guide.stiffness |= {log_lengths: 1.0, kernel.raw_outputscale: 1.0}
