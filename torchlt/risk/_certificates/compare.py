"""A paired comparison of two models."""

import torch

from torchlt._core.inputs import TensorLike
from torchlt._core.ranks import Group, collective
from torchlt._data.batches import Data, Target
from torchlt._evaluation.feed import Model
from torchlt._evaluation.outputs import Output
from torchlt._evaluation.traits import Loss
from torchlt.risk._certificates.bounded import BoundedLosses
from torchlt.risk._certificates.comparison import Comparison, compared
from torchlt.risk._certificates.stream import Source
from torchlt.risk._certificates.terms import Terms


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
    binary: bool = False,
    target: Target = None,
    output: Output = None,
    groups: TensorLike = None,
    batch_size: int | None = None,
    group: Group = None,
    progress: bool = True,
) -> Comparison:
    """Bound the difference of two models' true risks on both sides, from their losses on the same examples.

    For error rates it joins Clopper-Pearson intervals on how often just one model errs, and on how often that is the
    first. For other losses it is `bounds.mixture` on the differences. ``candidates`` counts the pairs
    that are compared on this data; the other arguments are `certify`'s.

    >>> from torchlt.losses import ZeroOneLoss
    >>> compare(lambda x: x < 100, lambda x: x < 110, (torch.arange(1000), torch.zeros(1000)), ZeroOneLoss()).better
    0
    """
    terms = Terms.read(delta, candidates)
    source = Source(data, target, output, groups, batch_size, group, progress)
    stream = BoundedLosses([first, second], source, loss, loss_range, binary)
    stream.require_same(**vars(terms))
    differences = torch.cat([values[0] - values[1] for values in stream])
    return compared(differences, stream.about(), terms)
