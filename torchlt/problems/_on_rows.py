"""Models that take a table's rows, as predictors of row numbers."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from torchlt._core.inputs import as_tensor
from torchlt._core.random import Bookmark, preserved_state
from torchlt._data import rows
from torchlt._evaluation.predictors import Feed, Predictors, Separate, evaluating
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
        if isinstance(inputs, Tensor) and isinstance(getattr(model, "__self__", model), nn.Module):
            return Separate([model])(inputs[None])[0]
        with evaluating(model):
            output = _call(model, inputs)
        predictions = read_predictions(getattr(output, "logits", output), self.table.classes, "the model's output")
        if predictions.ndim == 0 and len(row_numbers) == 1:  # a model that ends in squeeze()
            return predictions[None]
        if predictions.shape[:1] != row_numbers.shape[:1]:
            raise ValueError(
                f"the model must give a row for each example, got shape {tuple(predictions.shape)} "
                f"for {len(row_numbers)} rows"
            )
        return predictions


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


def _call(model: Callable[..., Any], inputs: rows.Tree) -> Any:
    """A mapping goes in as keyword arguments and a tuple as positional ones, unless the model takes just one."""
    if not isinstance(inputs, dict | tuple):
        return model(inputs)
    feed = Feed(model)
    if feed.dtype is not None:
        inputs = rows.map_leaves(lambda leaf: _for_module(leaf, feed), inputs)
    arguments, keywords = as_arguments(model, inputs)
    return model(*arguments, **keywords)


def as_arguments(model: Callable[..., Any], inputs: rows.Tree) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Several inputs as the model's arguments: one each, or all in one if that alone fits its signature."""
    spread = ((), inputs) if isinstance(inputs, dict) else (tuple(inputs), {})
    whole: tuple[tuple[Any, ...], dict[str, Any]] = ((inputs,), {})
    return whole if not _accepts(model, *spread) and _accepts(model, *whole) else spread


def _accepts(model: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
    try:
        inspect.signature(model.forward if isinstance(model, nn.Module) else model).bind(*arguments, **keywords)
    except (TypeError, ValueError):
        return False
    return True


def _for_module(leaf: Any, feed: Feed) -> Any:
    """Numbers on the module's device. Integers stay integers, since among several inputs they are often indices."""
    if rows.length(leaf) is None:
        return leaf
    try:
        values = as_tensor(leaf, "x")
    except (TypeError, ValueError):
        return leaf
    return values.to(feed.device, feed.dtype if values.is_floating_point() else None)
