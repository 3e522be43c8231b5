"""Bounds for all members of a finite class at once. Its ``size`` may be a Python integer of any length."""

import math

from torch import Tensor

from torchlt._core.arguments import (
    as_chance,
    as_confidence,
    as_count,
    as_errors,
    as_nonnegative,
    as_risk,
    as_sample_size,
    log_size,
    raised,
    together,
)
from torchlt._core.inputs import TensorLike
from torchlt.bounds._binomial import invert_binomial


def finite_class(
    errors: TensorLike, n: TensorLike, size: TensorLike, delta: TensorLike, *, form: str = "clopper_pearson"
) -> Tensor:
    """The union bound over a class fixed before the sample: Clopper-Pearson at δ/size or, with ``form="hoeffding"``,
    the two-sided errors/n + √(ln(2·size/δ)/2n).

    >>> round(finite_class(0, 10**6, 2**10_000, 0.05).item(), 5)
    0.00691
    """
    k, count, logarithm, chance = together(*as_errors(errors, n), log_size(size), as_confidence(delta))
    cost = raised(logarithm - chance.log())
    if form == "clopper_pearson":
        return invert_binomial(k, count, -cost)
    if form == "hoeffding":
        return as_risk(k / count + ((cost + math.log(2)) / (2 * count)).sqrt())
    raise ValueError(f"form must be 'clopper_pearson' or 'hoeffding', got {form!r}")


def finite_class_tail(n: TensorLike, size: TensorLike, epsilon: TensorLike, *, width: TensorLike = 1.0) -> Tensor:
    """P(some |risk − R| > ε) ≤ 2·size·exp(−2nε²/width²), for losses in a range of that width: 2B for |loss| ≤ B."""
    count, logarithm, margin, span = together(
        as_count(n, "n"), log_size(size), as_nonnegative(epsilon, "epsilon"), as_nonnegative(width, "width")
    )
    return as_chance(raised(logarithm + math.log(2)) - 2 * count * (margin / span.clamp(min=1e-150)).square())


def pac_sample_size(size: TensorLike, epsilon: TensorLike, delta: TensorLike) -> Tensor:
    """⌈(ln size + ln(1/δ))/ε⌉ examples leave no hypothesis that makes no error and has a true risk over ε.

    >>> pac_sample_size(1000, 0.01, 0.05)
    tensor(991)
    """
    logarithm, margin, chance = together(log_size(size), as_confidence(epsilon, "epsilon"), as_confidence(delta))
    return as_sample_size((logarithm - chance.log()) / margin)


def uniform_sample_size(size: TensorLike, epsilon: TensorLike, delta: TensorLike) -> Tensor:
    """⌈(ln size + ln(2/δ))/2ε²⌉ examples put every hypothesis's empirical risk within ε of its true one."""
    logarithm, margin, chance = together(log_size(size), as_confidence(epsilon, "epsilon"), as_confidence(delta))
    return as_sample_size((logarithm + math.log(2) - chance.log()) / (2 * margin.square()))
