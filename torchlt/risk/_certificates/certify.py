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
from torchlt._data.batches import Data
from torchlt._evaluation.predictors import Model
from torchlt._evaluation.scorer import Loss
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
    model: Model,
    data: Data,
    loss: Loss,
    *,
    delta: float = 0.05,
    candidates: int = 1,
    loss_range: tuple[float, float] | None = None,
    method: str | None = None,
    groups: TensorLike = None,
    batch_size: int | None = None,
    group: Group = None,
    progress: bool = True,
) -> Certificate:
    """Bound the true risk of a model that has not seen ``data``, with probability 1 − δ.

    The bound is Clopper-Pearson for an error rate, and kl for a loss in ``loss_range``, unless ``method="betting"``.
    ``candidates`` counts the models from which this one was picked with the help of ``data``. ``groups`` labels rows
    that are not independent, such as one patient's. With a process ``group``, each rank passes its shard.

    >>> from torchlt.losses import ZeroOneLoss
    >>> x = torch.arange(1000)
    >>> certify(lambda x: x < 20, (x, torch.zeros(1000)), ZeroOneLoss())
    With 95% confidence, the error rate is at most 0.02894 (0.02 measured, n = 1,000; Clopper-Pearson bound).
    δ: 0.05 for the draw of the data.
    This assumes that:
    ...
    """
    stream = BoundedLosses([model], data, loss, loss_range, groups, batch_size, group, progress)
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
    groups: TensorLike = None,
    batch_size: int | None = None,
    group: Group = None,
    progress: bool = True,
) -> Selection:
    """Pick the best of some models that were fixed without ``data``, in one pass, and `certify` it at δ/len(models).

    ``candidates`` counts all the models tried on this data, if there were more than these.
    """
    if callable(models) and not isinstance(models, nn.ModuleList | nn.ModuleDict):
        raise TypeError(f"models must be a list or dict of models, got one {type(models).__name__}")
    named = dict(models.items() if isinstance(models, Mapping | nn.ModuleDict) else enumerate(models))
    if not named:
        raise ValueError("models must hold at least one model")
    if len(named) > 1 and len({id(model) for model in named.values()}) == 1 and isinstance(models, Iterator):
        raise ValueError("models gave the same object each time; give each checkpoint its own copy.deepcopy")
    count = len(named) if candidates is None else as_integer(candidates, "candidates", len(named))
    stream = BoundedLosses(list(named.values()), data, loss, loss_range, groups, batch_size, group, progress)
    stream.require_same(models=list(map(str, named)))
    found = _certificates(stream, read_delta(delta), count, method)
    best = min(range(len(found)), key=lambda index: found[index].upper)
    return Selection(list(named)[best], found[best], tuple(found))


def _certificates(stream: BoundedLosses, delta: float, candidates: int, method: str | None) -> list[Certificate]:
    if method not in (None, "clopper_pearson", "kl", "betting"):
        raise ValueError(f"method must be 'clopper_pearson', 'kl' or 'betting', got {method!r}")
    stream.require_same(delta=delta, candidates=candidates, method=method)
    totals, n, kept = torch.zeros(len(stream.feeds), dtype=torch.float64, device="cpu"), 0, []
    for values in stream:
        if method == "clopper_pearson" and not stream.binary:
            raise ValueError("Clopper-Pearson needs zero-one loss with one decision for each example, and no groups")
        totals, n = totals + values.sum(1), n + values.shape[1]
        kept += [values] if method == "betting" else []
    method, each, seed = method or ("clopper_pearson" if stream.binary else "kl"), delta / candidates, None
    if method == "betting":
        seed = gather(lambda: secrets.randbits(53), stream.shards.group)[0]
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
