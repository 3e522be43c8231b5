"""How `fit` trains the prior and the posterior."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from torchlt import bounds
from torchlt._core.inputs import as_tensor
from torchlt._core.progress import progress_bar
from torchlt._data.reader import Reader
from torchlt._data.rows import Tree, take
from torchlt._evaluation.feed import Feed
from torchlt._evaluation.outputs import Output
from torchlt._evaluation.predictors import for_training
from torchlt._evaluation.recurrent import differentiable_in_eval
from torchlt.pacbayes._bound import class_scores, count_errors, objective
from torchlt.pacbayes._posterior import GaussianPosterior

_LEAST_STEPS = 300
_TRIAL_ROWS = 10_000


def steps_for(epochs: int | None, default: int, n: int, batch_size: int) -> int:
    steps = math.ceil((default if epochs is None else epochs) * n / min(n, batch_size))
    return max(steps, _LEAST_STEPS) if epochs is None else steps


def _descend(
    optimizer: torch.optim.Optimizer,
    loss_at: Callable[[Tensor], Tensor],
    rows: Iterator[Tensor],
    steps: int,
    progress: bool,
) -> None:
    """The rate rises over the first twentieth of the steps, and then falls to 0."""
    rates = [group["lr"] for group in optimizer.param_groups]
    with progress_bar(steps, "step", progress) as bar:
        for step, batch in zip(range(steps), rows, strict=False):
            for group, rate in zip(optimizer.param_groups, rates, strict=True):
                group["lr"] = rate * min(1, (step + 1) / (0.05 * steps)) * (1 - step / steps)
            loss_at(batch).backward()
            optimizer.step()
            optimizer.zero_grad()
            bar.update()


def _shuffled(y: Tensor, batch_size: int) -> Iterator[Tensor]:
    length = min(len(y), batch_size)
    while True:
        yield from torch.randperm(len(y), device=y.device)[: len(y) // length * length].view(-1, length)


def train_prior(
    network: nn.Module, x: Tree, y: Tensor, steps: int, batch_size: int, output: Output, progress: bool
) -> None:
    """AdamW on cross entropy. Smoothed labels leave wide margins, which survive noise in the weights."""
    feed = Feed(for_training(network), output)

    def loss_at(rows: Tensor) -> Tensor:
        scores = as_tensor(feed.call((take(x, rows),), len(rows)), "the network's output")
        return nn.functional.cross_entropy(class_scores(scores), y[rows], label_smoothing=0.1)

    weights = [weight for weight in network.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=2e-3 if steps > 4 * _LEAST_STEPS else 1e-2, weight_decay=0.05, fused=True)
    with differentiable_in_eval(feed):  # the network may keep some layers frozen in eval mode
        _descend(optimizer, loss_at, _shuffled(y, batch_size), steps, progress)


def train_posterior(
    posterior: GaussianPosterior, x: Tree, y: Tensor, steps: int, batch_size: int, delta: float, progress: bool
) -> None:
    # A step moves every weight by about the rate, and the divergence that all can share does not grow with them.
    rate = min(0.1, 20 / math.sqrt(sum(shift.numel() for shift in posterior.shifts))) * min(1, math.sqrt(400 / steps))
    rate *= 1 if posterior.log_widths is not None else 0.1
    groups = [{"params": posterior.shifts, "lr": rate}, {"params": posterior.log_ratios, "lr": rate / 6}]
    groups += [] if posterior.log_widths is None else [{"params": [posterior.log_widths], "lr": 0.03}]
    optimizer = torch.optim.Adam(groups, eps=1e-12, fused=True)
    posterior.train()

    def loss_at(rows: Tensor) -> Tensor:
        return objective(posterior, take(x, rows), y[rows], len(y), delta=delta)

    _descend(optimizer, loss_at, _shuffled(y, batch_size), steps, progress)


@torch.no_grad()
def shrink(posterior: GaussianPosterior, x: Tree, y: Tensor, delta: float, seed: int) -> None:
    """Move back towards the prior if that looks better. The bound holds for all posteriors at once, so this is free."""
    moved, some = [*posterior.shifts, *posterior.log_ratios], take((x, y), slice(_TRIAL_ROWS))
    trained, found = [part.clone() for part in moved], {}

    def scale_by(factor: float) -> None:
        for part, whole in zip(moved, trained, strict=True):
            torch.mul(whole, factor, out=part)

    for factor in (1.0, 0.5, 0.0):
        scale_by(factor)
        errors, n = count_errors(posterior, Reader(some), seed)
        found[factor] = bounds.pac_bayes(errors / n, len(y), posterior.divergence().item(), delta).item()
    scale_by(min(found, key=found.__getitem__))
