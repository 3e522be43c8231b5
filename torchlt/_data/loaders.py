"""Which rows a DataLoader gives: no row twice, and no padding."""

import copy
import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, DistributedSampler

from torchlt._data.batches import batches

_INSTEAD = "use a DataLoader that gives each row once, with the default sampler"


def is_indexed(data: object) -> bool:
    return isinstance(data, DataLoader) and not isinstance(data.dataset, torch_data.IterableDataset)


def sampler_of(loader: DataLoader[Any]) -> Any:
    """The sampler of single rows, under any that batch or wrap it."""
    sampler: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    while hasattr(sampler, "sampler"):
        sampler = sampler.sampler
    return sampler


def unwrapped(data: Any) -> Any:
    """The data under any progress bar."""
    while type(data).__module__.startswith("tqdm.") and getattr(data, "iterable", None) is not None:
        data = data.iterable
    return data


def keeps_row_order(data: Any) -> bool:
    """Whether the place of each example in the caller's data is known."""
    if not is_indexed(data):
        return isinstance(data, tuple | list)
    return data.collate_fn is torch_data.default_collate and data.batch_sampler is not None


class Reader:
    """Gives batches that repeat no row, as far as can be told."""

    def __init__(self, data: Any, batch_size: int | None, *, record: bool = False) -> None:
        self.source, self.batch_size, self._rows = unwrapped(data), batch_size, None
        if isinstance(self.source, torch_data.dataloader._BaseDataLoaderIter):
            raise TypeError("pass the DataLoader itself and not iter(loader), so that its sampler can be checked")
        if is_indexed(self.source):
            _require_plain_sampling(self.source)
            self._rows = Rows(self.source, refuse_repeats=True, record=record)
            self.source = self._rows.loader

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        stream = batches(self.source, self.batch_size)
        if self._rows is None and getattr(self.source, "num_workers", 0) > 1:
            first = list(itertools.islice(stream, 2))
            if len(first) == 2 and all(map(torch.equal, *first)):
                raise ValueError(
                    "each worker of this DataLoader gives the same rows, and copies are not independent; "
                    "shard the IterableDataset by get_worker_info(), or use one worker"
                )
            return itertools.chain(first, stream)
        return stream

    def indexed(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """With each batch, its indices in a recorded loader's data set, or else its positions."""
        seen = 0
        for x, y in self:
            index = range(seen, seen + len(x)) if self._rows is None else self._rows.batches.popleft()
            seen += len(x)
            yield x, y, torch.as_tensor(index, device="cpu")


def _require_plain_sampling(loader: DataLoader[Any]) -> None:
    sampler = sampler_of(loader)
    if isinstance(sampler, torch_data.WeightedRandomSampler):
        raise ValueError(f"a WeightedRandomSampler changes the distribution of the data; {_INSTEAD}")
    if getattr(sampler, "replacement", False):
        raise ValueError(f"a sampler with replacement repeats rows, which are then not independent; {_INSTEAD}")
    if isinstance(loader.dataset, torch_data.Subset | torch_data.ConcatDataset):
        origins = _origins(loader.dataset, {})
        if len(np.unique(origins)) < len(origins):
            raise ValueError(
                f"this {type(loader.dataset).__name__} repeats a row, and copies are not independent; drop them"
            )


def _origins(dataset: Any, sources: dict[int, int]) -> np.ndarray:
    """A number for each row, from its place in the data set that finally holds it."""
    if isinstance(dataset, torch_data.Subset):
        return _origins(dataset.dataset, sources)[_keys(dataset.indices)]
    if isinstance(dataset, torch_data.ConcatDataset):
        return np.concatenate([_origins(part, sources) for part in dataset.datasets])
    return np.arange(len(dataset)) + (sources.setdefault(id(dataset), len(sources)) << 40)


def _keys(batch: Any) -> list[Any]:
    keys = batch.tolist() if hasattr(batch, "tolist") else list(batch)
    return [key.item() for key in keys] if keys and isinstance(keys[0], Tensor) else keys


class Rows:
    """Stands between a loader and its sampler. ``loader`` is the copy to read; with ``record``, ``batches`` then queues
    the indices of each batch."""

    def __init__(self, loader: Any, *, refuse_repeats: bool, record: bool) -> None:
        self._batched = loader.batch_sampler is not None
        self._source: Any = loader.batch_sampler if self._batched else loader.sampler
        self._sampler, self._record = sampler_of(loader), record
        self.batches: deque[list[Any]] = deque()
        kind, layers = type(self._sampler), (self._sampler, getattr(self._source, "sampler", None))
        plain = self._source is self._sampler or (
            type(self._source) is torch_data.BatchSampler and layers[0] is layers[1]
        )
        distinct = kind in (torch_data.SequentialSampler, DistributedSampler) or (
            kind is torch_data.RandomSampler and len(self._sampler) <= len(self._sampler.data_source)
        )
        self._checks = refuse_repeats and not (plain and distinct)
        self._padding = _padding(self._sampler)
        self.loader = loader
        if record or self._checks or self._padding:
            self.loader = copy.copy(loader)
            name = "batch_sampler" if self._batched else "sampler"
            vars(self.loader).update({name: self, "in_order": True, "persistent_workers": False, "_iterator": None})

    def __len__(self) -> int:
        return len(self._source)

    def __iter__(self) -> Iterator[Any]:
        seen: set[Any] = set()
        for batch in self._source:
            lone = not self._batched and not isinstance(batch, list)  # an item that is a whole batch
            keys = _keys([batch] if lone else batch)
            keys = [key for key in keys if key not in self._padding] if self._padding else keys
            if self._checks:
                count = len(seen) + len(keys)
                seen.update(keys)
                if len(seen) < count:
                    raise ValueError(f"the sampler gave a row twice, and copies are not independent; {_INSTEAD}")
            if keys:
                if self._record:
                    self.batches.append(keys)
                yield batch if lone else keys


def _padding(sampler: Any) -> set[int]:
    """The row that a DistributedSampler repeats from another rank's shard, to make the shards equal."""
    if not isinstance(sampler, DistributedSampler):
        return set()
    rows = len(sampler.dataset)  # type: ignore[arg-type]
    return set(list(sampler)[len(range(sampler.rank, rows, sampler.num_replicas)) :])
