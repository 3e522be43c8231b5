"""Data that the ranks of a process group read a part of each."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from torchlt._core.random import checksum, seeded
from torchlt._core.ranks import Group, gather, rank_and_count
from torchlt._data.batches import batches
from torchlt._data.loaders import is_indexed, sampler_of

T = TypeVar("T")
_COMPARED_ROWS = 32


class Shards:
    """Joins the ranks' results, and refuses shards that are seen to overlap."""

    def __init__(self, data: Any, group: Group) -> None:
        self.group, self._alone = group, rank_and_count(group)[1] == 1
        sampler = sampler_of(data) if is_indexed(data) else None
        self._sampler = sampler if isinstance(sampler, DistributedSampler) else None
        whole = not self._alone and type(sampler) in (RandomSampler, SequentialSampler)
        self._source = _data_set_mark(data) if whole and data.batch_sampler is not None else None
        self._rows = 0
        self._sums: list[Tensor | float] = [0.0, 0.0]  # they stay on the data's device until the end

    def note(self, x: Tensor, y: Tensor) -> None:
        if not self._alone and self._sampler is None:
            self._rows += len(x)
            sums = [part.detach().sum(dtype=torch.float64) for part in (x, y)]
            self._sums = [total + more for total, more in zip(self._sums, sums, strict=True)]

    def gather(self, work: Callable[[], T]) -> list[T]:
        results, marks = zip(*gather(lambda: (work(), self._mark()), self.group), strict=True)
        if len({scheme for scheme, _ in marks}) > 1:
            raise ValueError("the ranks' DistributedSamplers differ in their data, seed, epoch or number of replicas")
        parts = [part for _, own in marks for part in own if part is not None]
        if len(set(parts)) < len(parts):
            raise ValueError(
                "two ranks read the same data, which would count twice; give each its own shard, as a "
                "DistributedSampler does, or leave out group="
            )
        return list(results)

    def _mark(self) -> tuple[object, list[object]]:
        """What all ranks must share, and what no two may."""
        if (sampler := self._sampler) is not None:
            order = (sampler.seed + sampler.epoch) if sampler.shuffle else None
            return (len(sampler.dataset), sampler.num_replicas, order), [sampler.rank]  # type: ignore[arg-type]
        read = (self._rows, *(f"{float(total):.10g}" for total in self._sums)) if self._rows else None
        return None, [read, self._source]


def _data_set_mark(loader: DataLoader[Any]) -> tuple[int, str] | None:
    """What a loader draws from, however it shuffles, drops or augments; ``None`` if other data may share the mark."""
    rows = len(loader.dataset)  # type: ignore[arg-type]
    if rows < _COMPARED_ROWS:
        return None
    few = DataLoader(
        loader.dataset,
        batch_sampler=[[i * rows // _COMPARED_ROWS for i in range(_COMPARED_ROWS)]],
        num_workers=min(1, loader.num_workers),
        collate_fn=loader.collate_fn,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
    )
    with seeded(0, torch.device("cpu")):
        (batch,) = few
    for x, y in batches([batch[:2] if isinstance(batch, tuple | list) else batch]):
        if len(x.unique(dim=0)) > _COMPARED_ROWS / 2:
            return rows, checksum(x, y)
    return None
