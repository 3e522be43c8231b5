"""Which group each example belongs to."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from torchlt._core.inputs import TensorLike, as_examples
from torchlt._data.batches import Data
from torchlt._data.loaders import Reader, is_indexed, keeps_row_order

_IN_BATCHES = 'have each batch be (x, y, labels), and pass groups="batch"'


class Grouping:
    """Numbers the groups from 0, in ``numbers``. ``groups`` is a label for each row, or "batch"."""

    def __init__(self, groups: TensorLike, data: Data) -> None:
        self.numbers: dict[Any, int] = {}
        self._data: Any = data
        self._codes = None if isinstance(groups, str) and groups == "batch" else encode(groups, self.numbers)
        if self._codes is not None and not keeps_row_order(data):
            raise ValueError(
                f"groups cannot be matched to the rows of a stream or of a custom collate_fn; {_IN_BATCHES}"
            )

    def batches(self, batch_size: int | None) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        reader = Reader(self._data, batch_size, record=self._codes is not None)
        if self._codes is None:
            yield from self._labelled(reader.source)
            return
        rows = len(self._data.dataset) if is_indexed(self._data) else sum(len(x) for x, _ in reader)
        if rows != len(self._codes):
            raise ValueError(f"groups needs a label for each row of the data, got {len(self._codes)} for {rows}")
        for x, y, index in reader.indexed():
            yield x, y, self._codes[index]

    def _labelled(self, source: Iterable[Any]) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        for batch in [source] if isinstance(source, tuple) else source:
            if not isinstance(batch, tuple | list) or len(batch) != 3:
                raise TypeError('with groups="batch", each batch must be (x, y, labels)')
            x, y = as_examples(*batch[:2])
            codes = encode(batch[2] if isinstance(source, tuple) else self._by_row(batch[2], len(x)), self.numbers)
            if len(codes) != len(x):
                raise ValueError(f"groups needs a label for each row of a batch, got {len(codes)} for {len(x)}")
            if len(x):
                yield x, y, codes

    def _by_row(self, labels: Any, rows: int) -> Any:
        """A DataLoader turns labels of several parts into a list with a column for each part."""
        if not isinstance(labels, list | tuple) or not labels:
            return labels
        if not all(isinstance(_name(part), tuple) and len(part) == rows for part in labels):
            return [labels] if rows == 1 else labels
        if len(labels) == rows and getattr(self._data, "collate_fn", None) is not default_collate:
            raise ValueError(
                f"groups of {rows} parts in a batch of {rows} rows could be read by rows or by columns; "
                "give each row one label, such as a string, or give the batch's labels as one array"
            )
        return list(zip(*map(_name, labels), strict=True))


def encode(labels: TensorLike, numbers: dict[Any, int]) -> Tensor:
    """Each label's number. New labels are added to ``numbers``."""
    items = labels
    if not isinstance(labels, list | tuple):
        array = labels.cpu().numpy() if isinstance(labels, Tensor) else np.asarray(labels)
        if array.ndim == 0:
            raise ValueError(f"groups must hold a label for each row, such as a patient's number, got {labels!r}")
        items = array.tolist()
    names = [_name(item) for item in items]
    if any(map(_is_missing, set(names))):
        raise ValueError("groups has a missing label; give each such row its true group, or drop it")
    return torch.tensor([numbers.setdefault(name, len(numbers)) for name in names], dtype=torch.int64, device="cpu")


def _is_missing(name: Any) -> bool:
    if isinstance(name, tuple):
        return any(map(_is_missing, name))
    return not isinstance(name, str) and str(name) in ("None", "nan", "NaT", "<NA>")


def _name(label: Any) -> Any:
    """A label that compares by value, as a tensor does not."""
    label = label.tolist() if isinstance(label, Tensor | np.ndarray) else label
    if not isinstance(label, list | tuple):
        return label
    return _name(label[0]) if len(label) == 1 else tuple(map(_name, label))
