"""Bounds in closed form on a mean or a distribution function, and the betting bound."""

import math

import torch
from torch import Tensor

from torchlt._core.arguments import (
    as_chance,
    as_confidence,
    as_count,
    as_fraction,
    as_nonnegative,
    as_risk,
    as_sample_size,
    raised,
    together,
)
from torchlt._core.inputs import TensorLike, as_integer
from torchlt._core.random import derive_seed
from torchlt._core.results import Complexity


def hoeffding(risk: TensorLike, n: TensorLike, delta: TensorLike) -> Tensor:
    """R ≤ risk + √(ln(1/δ)/2n), for one hypothesis with losses in [0, 1] (Hoeffding, 1963).

    >>> round(hoeffding(0.02, 1000, 0.05).item(), 4)
    0.0587
    """
    q, size, chance = together(as_fraction(risk, "risk"), as_count(n, "n"), as_confidence(delta))
    return as_risk(q + (-chance.log() / (2 * size)).sqrt())


def hoeffding_tail(n: TensorLike, epsilon: TensorLike, *, two_sided: bool = False) -> Tensor:
    """P(R − risk > ε) ≤ exp(−2nε²), or twice that for |R − risk|."""
    size, margin = together(as_count(n, "n"), as_nonnegative(epsilon, "epsilon"))
    return as_risk((1 + two_sided) * as_chance(-2 * size * margin.square()))


def hoeffding_sample_size(epsilon: TensorLike, delta: TensorLike, *, two_sided: bool = False) -> Tensor:
    """The n from which `hoeffding_tail` is at most δ."""
    margin, chance = together(as_confidence(epsilon, "epsilon"), as_confidence(delta))
    return as_sample_size((math.log(1 + two_sided) - chance.log()) / (2 * margin.square()))


def dkw(n: TensorLike, delta: TensorLike) -> Tensor:
    """sup |Fₙ − F| ≤ √(ln(2/δ)/2n), for an empirical distribution function (Massart, 1990)."""
    size, chance = together(as_count(n, "n"), as_confidence(delta))
    return as_risk(((math.log(2) - chance.log()) / (2 * size)).sqrt())


def dkw_tail(n: TensorLike, epsilon: TensorLike) -> Tensor:
    """P(sup |Fₙ − F| > ε) ≤ 2 exp(−2nε²)."""
    return hoeffding_tail(n, epsilon, two_sided=True)


def dkw_sample_size(epsilon: TensorLike, delta: TensorLike) -> Tensor:
    """The n from which `dkw` is at most ε."""
    return hoeffding_sample_size(epsilon, delta, two_sided=True)


def rademacher(risk: TensorLike, n: TensorLike, complexity: TensorLike, delta: TensorLike) -> Tensor:
    """R ≤ risk + complexity + 3√(ln(2/δ)/2n), for all of a class of ±1 classifiers under zero-one loss.

    ``complexity`` is the class's empirical Rademacher complexity on the sample, or a bound on it such as `massart`.
    One that `risk.rademacher_complexity` took from m draws costs a third of δ: the bound is then
    risk + complexity + 3√(ln(3/δ)/2n) + √(2 ln(3/δ)/nm), by McDiarmid's inequality on the nm signs.
    """
    size, draws = as_count(n, "n"), 0
    if isinstance(complexity, Complexity):
        if complexity.lower_only:
            raise ValueError("this complexity is a lower estimate, from training, and a bound needs an upper one")
        if (size != complexity.points).any():
            raise ValueError(
                f"the complexity must be that of the sample itself: it is for {complexity.points} points, and n is {n}"
            )
        complexity, draws = complexity.value.clamp(min=0), complexity.n
    q, size, extra, chance = together(
        as_fraction(risk, "risk"), size, as_nonnegative(complexity, "complexity"), as_confidence(delta)
    )
    deviation = ((math.log(3 if draws else 2) - chance.log()) / (2 * size)).sqrt()
    return as_risk(q + extra + (3 + (2 / math.sqrt(draws) if draws else 0)) * deviation)


def massart(n: TensorLike, log_count: TensorLike) -> Tensor:
    """√(2 ln τ / n) bounds the Rademacher complexity of τ labelings of n points."""
    size, logarithm = together(as_count(n, "n"), as_nonnegative(log_count, "log_count"))
    return raised(logarithm.sqrt() * (2 / size).sqrt())


def _read_losses(losses: TensorLike, delta: TensorLike, least: int) -> tuple[Tensor, Tensor]:
    values = as_fraction(losses, "losses")
    if values.ndim == 0 or values.shape[-1] < least:
        raise ValueError(
            f"losses needs {least} or more examples along its last dimension, got shape {tuple(values.shape)}"
        )
    values, chance = together(values, as_confidence(delta)[..., None])
    return values, -chance[..., 0].log()


def empirical_bernstein(losses: TensorLike, delta: TensorLike) -> Tensor:
    """R ≤ mean + √(2s² ln(2/δ)/n) + 7 ln(2/δ)/3(n − 1), for one hypothesis (Maurer and Pontil, 2009).

    ``losses`` lie in [0, 1], with the examples along the last dimension.
    """
    values, cost = _read_losses(losses, delta, 2)
    n, cost = values.shape[-1], cost + math.log(2)
    return as_risk(values.mean(-1) + values.std(-1) * (2 * cost / n).sqrt() + 7 * cost / (3 * (n - 1)))


@torch.no_grad()
def betting(losses: TensorLike, delta: TensorLike, *, seed: int | None = None) -> Tensor:
    """The least risk against which a gambler's wealth passes 1/δ, for one hypothesis (Waudby-Smith and Ramdas, 2024).

    The bets need the losses in random order, so they are shuffled with fresh entropy, and the result varies from call
    to call. A ``seed`` repeats a result, and must itself have been drawn at random.
    """
    values, cost = _read_losses(losses, delta, 1)
    n, generator = values.shape[-1], torch.Generator()
    generator.seed() if seed is None else generator.manual_seed(derive_seed(as_integer(seed, "seed", 0), "betting"))
    values = values[..., torch.randperm(n, generator=generator, device="cpu").to(values.device)]
    seen = torch.arange(2, n + 2, dtype=values.dtype, device=values.device)
    means = (0.5 + values.cumsum(-1)) / seen
    variances = (0.25 + (values - means).square().cumsum(-1)) / seen
    before = torch.nn.functional.pad(variances[..., :-1], (1, 0), value=0.25)
    stakes = (2 * cost[..., None] / (n * before)).sqrt().clamp(max=1)
    low, high = torch.zeros_like(cost), torch.ones_like(cost)
    for _ in range(44):
        middle = (low + high) / 2
        refuted = (stakes * (middle[..., None] - values)).log1p_().cumsum_(-1).amax(-1) > cost
        low, high = torch.where(refuted, low, middle), torch.where(refuted, middle, high)
    return as_risk(high)
