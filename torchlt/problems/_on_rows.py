"""Models that take a table's rows, as predictors of row numbers."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from torchlt._core.inputs import as_tensor
from torchlt._core.random import Bookmark, preserved_state
from torchlt._evaluation.feed import Feed
from torchlt._evaluation.labels import in_class_order
from torchlt._evaluation.modes import evaluating
from torchlt._evaluation.predictors import Predictors
from torchlt.problems._labels import read_predictions
from torchlt.problems._table import Table

_TRIED_ROWS = 8
Result = TypeVar("Result")


class OnRows(Predictors):
    """Models that get the rows as they came or, ``as_tensors``, as one tensor. They may predict labels as text."""

    def __init__(self, models: Sequence[Callable[..., Any]], table: Table, *, as_tensors: bool = False) -> None:
        self.models = list(models)
        self.table = table
        self.as_tensors = as_tensors
        self.example_bytes = table.row_bytes(dense=as_tensors)

    def __len__(self) -> int:
        return len(self.models)

    def __call__(self, x: Tensor) -> Tensor:
        outputs = [self._predict(model, row_numbers) for model, row_numbers in zip(self.models, x, strict=True)]
        return torch.stack(outputs).to(x.device)

    def tried_on(self, row_numbers: Tensor) -> "OnRows":
        """These predictors, once they have run on a few of the rows (trials, n, 2)."""
        with torch.no_grad(), preserved_state(row_numbers.device):
            self(row_numbers[:, :_TRIED_ROWS])
        return self

    def _predict(self, model: Callable[..., Any], row_numbers: Tensor) -> Tensor:
        inputs = self.table.inputs(row_numbers)
        if self.as_tensors:
            inputs = as_tensor(inputs, "x").to(row_numbers.device)
        feed = Feed(model)
        with evaluating(model):
            predictions = feed.call((inputs,), len(row_numbers))
        if isinstance(predictions, Tensor):
            return in_class_order(feed.model, predictions, self.table.classes)
        return read_predictions(predictions, self.table.classes, "the model's output")


def rows_or_tensors(attempt: Callable[[bool], Result], table: Table, device: torch.device) -> Result:
    """``attempt(as_tensors)`` on the rows as they came or, if that fails and they are all numbers, on tensors."""
    start = Bookmark(device)
    try:
        return attempt(False)
    except Exception as error:
        if table.has_several_inputs or (table.is_array and table.classes is None):
            raise
        start.go_back()
        try:
            return attempt(True)
        except Exception as second:
            error.add_note(f"The rows came as a {type(table.x).__name__}. As a tensor they gave {second!r}")
            raise error from None
