"""A paired comparison of two models."""

import math
from dataclasses import dataclass

import torch

from torchlt import bounds
from torchlt._core.inputs import TensorLike, as_integer
from torchlt._core.ranks import Group, collective
from torchlt._core.storage import Storable
from torchlt._data.batches import Data, Target
from torchlt._evaluation.feed import Model
from torchlt._evaluation.outputs import Output
from torchlt._evaluation.traits import Loss
from torchlt.risk._certificates.bounded import BoundedLosses
from torchlt.risk._certificates.certificate import METHOD_NAMES, confidence, outwards, shares, with_small_print
from torchlt.risk._certificates.certify import fixed_beforehand, read_delta

_RATE_SHARE = 0.1  # of δ, for how often the models differ. The sign of the difference needs only the rest


@dataclass(frozen=True, repr=False)
class Comparison(Storable):
    """With probability at least 1 − ``delta``, the first model's true risk less the second's is in [lower, upper]."""

    difference: float
    lower: float
    upper: float
    n: int
    delta: float
    method: str
    subject: str
    deltas: dict[str, float]
    assumptions: tuple[str, ...]

    @property
    def better(self) -> int | None:
        """0 or 1 for the model that is shown to have the lower risk, or ``None``."""
        return 0 if self.upper < 0 else 1 if self.lower > 0 else None

    def __repr__(self) -> str:
        verdict = {0: "The first is better", 1: "The second is better", None: "Neither is shown to be better"}
        claim = (
            f"With {confidence(self.delta)} confidence, the first model's {self.subject} less the second's is between "
            f"{outwards(self.lower, up=False)} and {outwards(self.upper, up=True)} ({self.difference:.4g} measured, "
            f"n = {self.n:,}; {METHOD_NAMES[self.method]} bound). {verdict[self.better]}."
        )
        return with_small_print(claim, self.deltas, self.assumptions)


@collective
def compare(
    first: Model,
    second: Model,
    data: Data,
    loss: Loss,
    *,
    delta: float = 0.05,
    candidates: int = 1,
    loss_range: tuple[float, float] | None = None,
    target: Target = None,
    output: Output = None,
    groups: TensorLike = None,
    batch_size: int | None = None,
    group: Group = None,
    progress: bool = True,
) -> Comparison:
    """Bound the difference of two models' true risks on both sides, from their losses on the same examples.

    For error rates it joins Clopper-Pearson intervals on how often just one model errs, and on how often that is the
    first. For other losses it is the empirical Bernstein bound on the differences. ``candidates`` counts the pairs
    that are compared on this data; the other arguments are `certify`'s.

    >>> from torchlt.losses import ZeroOneLoss
    >>> compare(lambda x: x < 100, lambda x: x < 110, (torch.arange(1000), torch.zeros(1000)), ZeroOneLoss()).better
    0
    """
    delta, candidates = read_delta(delta), as_integer(candidates, "candidates")
    stream = BoundedLosses(
        [first, second],
        data,
        loss,
        loss_range=loss_range,
        target=target,
        output=output,
        groups=groups,
        batch_size=batch_size,
        group=group,
        progress=progress,
    )
    stream.require_same(delta=delta, candidates=candidates)
    differences, each = torch.cat([values[0] - values[1] for values in stream]), delta / candidates
    n, width = len(differences), stream.high - stream.low
    if stream.binary:
        worse, differing = int((differences > 0).sum()), int((differences != 0).sum())
        rates, signs = (
            _interval(differing, n, _RATE_SHARE * each),
            _interval(worse, differing, (1 - _RATE_SHARE) * each),
        )
        ends = [rate * (2 * share - 1) for rate in rates for share in signs]
    elif n > 1:
        above, below = bounds.empirical_bernstein((1 + torch.stack([differences, -differences])) / 2, each / 2).tolist()
        ends = [1 - 2 * below, 2 * above - 1]
    else:
        ends = [-1.0, 1.0]
    return Comparison(
        difference=width * math.fsum(differences.tolist()) / n,
        lower=width * min(ends),
        upper=width * max(ends),
        n=n,
        delta=delta,
        method="discordant" if stream.binary else "bernstein",
        subject=stream.subject(),
        deltas=shares(delta, candidates),
        assumptions=(fixed_beforehand(candidates, "the pair of models was"), *stream.assumptions()),
    )


def _interval(count: int, n: int, delta: float) -> tuple[float, float]:
    if n == 0:
        return 0.0, 1.0
    rest, upper = bounds.clopper_pearson([n - count, count], n, delta / 2).tolist()
    return 1 - rest, upper
