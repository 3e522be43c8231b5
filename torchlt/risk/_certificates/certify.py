"""Certificates from held-out data."""

import secrets
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from torchlt import bounds
from torchlt._core.arguments import as_confidence
from torchlt._core.inputs import TensorLike, as_integer, as_positive
from torchlt._core.ranks import Group, collective, gather
from torchlt._core.storage import Storable
from torchlt._data.batches import Data, Target
from torchlt._evaluation.feed import Model
from torchlt._evaluation.outputs import Output
from torchlt._evaluation.traits import Loss
from torchlt.risk._certificates.bounded import BoundedLosses
from torchlt.risk._certificates.certificate import Certificate, shares


def read_delta(delta: float) -> float:
    return as_confidence(as_positive(delta, "delta")).item()


def fixed_beforehand(candidates: int, models: str = "the model was") -> str:
    if candidates > 1:
        return f"{models} among {candidates:,} candidates that were all fixed without this data"
    return f"{models} fixed without this data: not trained, tuned, stopped or chosen on it"


@collective
def certify(
    model: Model | None,
    data: Data,
    loss: Loss,
    *,
    delta: float = 0.05,
    candidates: int = 1,
    loss_range: tuple[float, float] | None = None,
    method: str | None = None,
    target: Target = None,
    output: Output = None,
    groups: TensorLike = None,
    batch_size: int | None = None,
    group: Group = None,
    progress: bool = True,
) -> Certificate:
    """Bound the true risk of a model that has not seen ``data``, with probability 1 − δ.

    Args:
        model: A module, a callable or a fitted estimator; or ``None`` if the inputs are outputs already.
        data: Independent examples, in any form that `empirical_risk` takes.
        loss: An error rate, or any loss with a ``loss_range``.
        delta: The probability with which the bound may fail.
        candidates: The number of models from which this one was picked with the help of ``data``.
        loss_range: The least and the greatest loss that any example can have.
        method: ``"clopper_pearson"``, the default for an error rate; ``"kl"``, for other losses; or ``"betting"``.
        target: The key of the targets in a batch, or a function of the batch.
        output: The key or index of the predictions in the model's output, or a function of it.
        groups: For rows that are not independent, such as one patient's, a label for each row or a key of the batches.
        batch_size: For data that comes whole, the rows in each call.
        group: A process group, of which each rank passes its shard.
        progress: Whether to show a progress bar after two seconds.

    >>> from torchlt.losses import ZeroOneLoss
    >>> x = torch.arange(1000)
    >>> certify(lambda x: x < 20, (x, torch.zeros(1000)), ZeroOneLoss())
    With 95% confidence, the error rate is at most 0.02894 (0.02 measured, n = 1,000; Clopper-Pearson bound).
    δ: 0.05 for the draw of the data.
    This assumes that:
    ...
    """
    stream = BoundedLosses(
        [model],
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
    return _certificates(stream, read_delta(delta), as_integer(candidates, "candidates"), method)[0]


@dataclass(frozen=True, repr=False)
class Selection(Storable):
    """The model with the least bound: its ``index``, or its key in a dict. All ``certificates`` hold at once."""

    index: Any
    certificate: Certificate
    certificates: tuple[Certificate, ...]

    def __repr__(self) -> str:
        return f"Model {self.index!r} has the least bound of {len(self.certificates)}. {self.certificate}"


@collective
def select(
    models: Iterable[Model] | Mapping[Hashable, Model],
    data: Data,
    loss: Loss,
    *,
    delta: float = 0.05,
    candidates: int | None = None,
    loss_range: tuple[float, float] | None = None,
    method: str | None = None,
    target: Target = None,
    output: Output = None,
    groups: TensorLike = None,
    batch_size: int | None = None,
    group: Group = None,
    progress: bool = True,
) -> Selection:
    """Pick the best of some models that were fixed without ``data``, in one pass, and `certify` it at δ/len(models).

    ``candidates`` counts all the models tried on this data, if there were more than these. The other arguments
    are `certify`'s.
    """
    if callable(models) and not isinstance(models, nn.ModuleList | nn.ModuleDict):
        raise TypeError(f"models must be a list or dict of models, got one {type(models).__name__}")
    named = dict(models.items() if isinstance(models, Mapping | nn.ModuleDict) else enumerate(models))
    if not named:
        raise ValueError("models must hold at least one model")
    if len(named) > 1 and len({id(model) for model in named.values()}) == 1 and isinstance(models, Iterator):
        raise ValueError("models gave the same object each time; give each checkpoint its own copy.deepcopy")
    count = len(named) if candidates is None else as_integer(candidates, "candidates", len(named))
    stream = BoundedLosses(
        list(named.values()),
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
    stream.require_same(models=list(map(str, named)))
    found = _certificates(stream, read_delta(delta), count, method)
    best = min(range(len(found)), key=lambda index: found[index].upper)
    return Selection(list(named)[best], found[best], tuple(found))


def _certificates(stream: BoundedLosses, delta: float, candidates: int, method: str | None) -> list[Certificate]:
    if method not in (None, "clopper_pearson", "kl", "betting"):
        raise ValueError(f"method must be 'clopper_pearson', 'kl' or 'betting', got {method!r}")
    stream.require_same(delta=delta, candidates=candidates, method=method)
    totals, n, kept = torch.zeros(stream.count, dtype=torch.float64, device="cpu"), 0, []
    for values in stream:
        if method == "clopper_pearson" and not stream.binary:
            raise ValueError("Clopper-Pearson needs zero-one loss with one decision for each example, and no groups")
        totals, n = totals + values.sum(1), n + values.shape[1]
        kept += [values] if method == "betting" else []
    method, each, seed = method or ("clopper_pearson" if stream.binary else "kl"), delta / candidates, None
    if method == "betting":
        seed = gather(lambda: secrets.randbits(53), stream.group)[0]
        uppers = bounds.betting(torch.cat(kept, 1).sort().values, each, seed=seed)
    else:
        uppers = bounds.kl(totals / n, n, each) if method == "kl" else bounds.clopper_pearson(totals, n, each)
    low, high = stream.low, stream.high
    return [
        Certificate(
            empirical=low + (high - low) * total / n,
            upper=min(high, low + (high - low) * upper),
            n=n,
            delta=delta,
            method=method,
            subject=f"the {stream.subject()}",
            deltas=shares(delta, candidates),
            assumptions=(fixed_beforehand(candidates), *stream.assumptions()),
            candidates=candidates,
            loss_range=(low, high),
            seed=seed,
            details={} if stream.groups is None else {"rows": stream.examples},
        )
        for total, upper in zip(totals.tolist(), uppers.tolist(), strict=True)
    ]
