"""Whatever a user passes as data, as a stream of (x, y) tensors."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from torchlt._core.inputs import as_examples, as_integer

Data: TypeAlias = tuple[Any, Any] | Iterable[Any]
"""A tuple (x, y), or any other iterable of (x, y) batches."""

CHUNK_BYTES = 2**23
"""Of inputs, for one call of a model. Its activations can be hundreds of times that."""
_MOST_ROWS = 2**14
_HELD_BYTES = 2**19
_FORMS = "data must be a tuple (x, y), or an iterable of (x, y) batches such as a DataLoader"


def batches(data: Data, batch_size: int | None = None) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the batches that are not empty. A tuple is cut into batches of ``batch_size``, or of a bounded size."""
    length = None if batch_size is None else as_integer(batch_size, "batch_size")
    if isinstance(data, tuple):
        if len(data) != 2 or all(map(_is_batch, data)):
            raise TypeError(f"{_FORMS}, got a tuple of {len(data)} that is not (x, y); put batches in a list")
        x, y = as_examples(*data)
        if len(x):
            length = length or min(_MOST_ROWS, max(1, CHUNK_BYTES // max(1, 4 * x[0].numel())))
            yield from zip(x.split(length), y.split(length), strict=True)
        return
    if not isinstance(data, Iterable) or (isinstance(data, Dataset) and not isinstance(data, IterableDataset)):
        raise TypeError(f"{_FORMS}, got {type(data).__name__}; a Dataset goes in a DataLoader")
    if length is not None:
        raise ValueError(f"batch_size is for a tuple (x, y); a {type(data).__name__} brings its own batches")
    for batch in data:
        if not isinstance(batch, tuple | list) or len(batch) != 2:
            held = f"{len(batch)} items" if isinstance(batch, tuple | list) else f"type {type(batch).__name__}"
            raise TypeError(f"{_FORMS}, got a {type(data).__name__} with a batch of {held}")
        x, y = as_examples(*batch)
        if len(x):
            yield x, y


def require_examples(count: int) -> None:
    if count == 0:
        raise ValueError("data holds no examples; a generator can be read only once")


def _is_batch(item: object) -> bool:
    return isinstance(item, tuple) and len(item) == 2 and all(isinstance(part, Tensor | np.ndarray) for part in item)


class Held:
    """Joins batches until they fill ``size`` bytes, for work that costs much the same whatever its size.

    The first goes through at once, so that bad input fails early.
    """

    def __init__(self, size: int = _HELD_BYTES) -> None:
        self._size = size
        self._batches: list[list[Tensor]] = []
        self._layout: object = None
        self._room = 0

    def add(self, *batch: Tensor) -> Iterator[list[Tensor]]:
        layout = [(part.shape[1:], part.dtype, part.device) for part in batch]
        if layout != self._layout:
            yield from self.release()
        self._layout = layout
        self._room -= 1024 + sum(part.nbytes for part in batch)
        # A loader or a model may reuse its buffer.
        self._batches.append(list(batch) if self._room < 0 else [part.clone() for part in batch])
        if self._room < 0:
            yield from self.release()
            self._room = self._size

    def release(self) -> Iterator[list[Tensor]]:
        held, self._batches = self._batches, []
        if held:
            yield held[0] if len(held) == 1 else [torch.cat(parts) for parts in zip(*held, strict=True)]
