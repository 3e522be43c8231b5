"""Summaries of a value for each size and trial, in which diverged trials are never dropped silently."""

import torch
from torch import Tensor

from torchlt._core.inputs import TensorLike, as_tensor


def mean_and_variance(values: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
    """The mean of the kept trials in each row, and that mean's variance."""
    count = kept.sum(-1)
    mean = torch.where(kept, values, 0.0).sum(-1) / count
    squares = torch.where(kept, values - mean[..., None], 0.0).square().sum(-1)
    return mean, squares / (count * (count - 1))


def quantiles(values: Tensor, levels: TensorLike, kept: Tensor) -> Tensor:
    """Interpolated quantiles of each row's kept trials, of shape (*levels.shape, rows). NaN counts as the worst."""
    q = as_tensor(levels, "q").to(values)
    if not ((q >= 0) & (q <= 1)).all():
        raise ValueError(f"q must lie in [0, 1], got {levels!r}")
    ordered = values.masked_fill(values.isnan() | ~kept, torch.inf).sort().values
    position = q[..., None] * (kept.sum(-1) - 1)
    rows = torch.arange(len(ordered), device=ordered.device)
    below, above = ordered[rows, position.floor().long()], ordered[rows, position.ceil().long()]
    return torch.where(below == above, below, below + (above - below) * position.frac())
