"""Class probabilities, integrated over Gaussian latent values."""

import math

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from torchlt._core.memory import chunk_length, require_memory
from torchlt.gp._inference.dense import posterior_root
from torchlt.likelihoods import Bernoulli


def of_two_classes(mean: Tensor, variance: Tensor, likelihood: Bernoulli) -> Tensor:
    """Both probabilities (..., 2), each to about 1e-10 of itself however small."""
    if likelihood.link == "probit":
        return likelihood.mean(torch.stack([-mean, mean], -1) / (1 + variance[..., None]).sqrt())
    side = torch.where(mean > 0, -1.0, 1.0)
    parts = zip((side * mean).flatten().split(2**12), variance.flatten().split(2**12), strict=True)
    lesser = torch.cat([_log_logistic_normal(*part) for part in parts]).exp().view_as(mean)
    return torch.stack([torch.where(mean > 0, lesser, 1 - lesser), torch.where(mean > 0, 1 - lesser, lesser)], -1)


def _log_logistic_normal(mean: Tensor, variance: Tensor) -> Tensor:
    """log E sigmoid(f) by the trapezoid rule, which converges geometrically, over whichever variable is narrower."""
    # sigmoid(f) = exp(f) sigmoid(−f) brings a far tail near the middle.
    far = mean < -variance / 2
    shift, mean = torch.where(far, mean + variance / 2, 0.0), torch.where(far, -mean - variance, mean)[:, None]
    deviation = variance.clamp(min=1e-300).sqrt()[:, None]
    z = torch.arange(-9, 11, 0.25, dtype=mean.dtype, device=mean.device)
    over_normal = (logsigmoid(mean + deviation * z) - z * z / 2).logsumexp(1) + math.log(0.25 / math.sqrt(2 * math.pi))
    t = torch.arange(-64, 40, 0.5, dtype=mean.dtype, device=mean.device)
    terms = torch.special.log_ndtr((mean - t) / deviation.clamp(min=2)) + logsigmoid(t) + logsigmoid(-t)
    return shift + torch.where(variance <= 4, over_normal, terms.logsumexp(1) + math.log(0.5))


def of_many_classes(mean: Tensor, covariance: Tensor, draws: int, seed: int) -> Tensor:
    """E softmax(f) by scrambled Sobol points in opposite pairs. Every test point gets the same ones."""
    classes = mean.shape[-1]
    require_memory(48 * draws * classes, mean.device, f"draws={draws:,} for {classes} classes")
    uniform = torch.quasirandom.SobolEngine(classes, scramble=True, seed=seed).draw(-(-draws // 2), dtype=torch.float64)
    z = torch.special.ndtri(uniform + 2.0**-31).to(mean.device).T
    z = torch.cat([z, -z], 1)
    roots = posterior_root(covariance, covariance.diagonal(dim1=-2, dim2=-1) + 1e-100).reshape(-1, classes, classes)
    length = chunk_length(64 * z.numel(), mean.device)
    centres = mean.reshape(-1, classes, 1)
    chances = centres.new_empty(len(centres), classes)  # a list of small parts would fragment the heap
    for first in range(0, len(centres), length):
        part = slice(first, first + length)
        chances[part] = (centres[part] + roots[part] @ z).softmax(1).mean(2)
    return chances.view_as(mean)
