"""Labels that are text, as class numbers."""

from typing import Any

import narwhals.stable.v2 as narwhals
import numpy as np
import torch
from torch import Tensor

from torchlt._core.inputs import as_tensor, columns_of, drop_column, is_frame, is_series, require_finite

Classes = tuple[str, ...]


def read_targets(y: Any) -> tuple[Tensor, Classes | None]:
    """The targets as numbers and, if they came as text, the label that each class number stands for."""
    texts = _texts(y)
    if texts is None:
        targets = as_tensor(y, "y").detach()
        require_finite(targets, "y")
        return drop_column(targets), None
    for row, label in enumerate(texts):
        if not isinstance(label, str):
            raise ValueError(f"y has {label!r} in row {row}, among labels that are text; fill or drop missing labels")
    classes = tuple(sorted(set(map(str, texts))))
    return _class_numbers(texts, classes), classes


def read_predictions(output: Any, classes: Classes | None, name: str) -> Tensor:
    """A model's output as numbers: labels that are text become their places in ``classes``."""
    texts = None if classes is None else _texts(output)
    if texts is None or classes is None:
        return as_tensor(output, name)
    if unknown := set(texts).difference(classes):
        raise ValueError(f"{name} holds the label {min(map(str, unknown))!r}, and the classes are {classes[:20]}")
    return _class_numbers(texts, classes)


def _class_numbers(texts: list[Any], classes: Classes) -> Tensor:
    places = {label: place for place, label in enumerate(classes)}
    return torch.tensor([places[label] for label in texts], device="cpu")


def _texts(column: Any) -> list[Any] | None:
    """The items of a single column, if any of them is text."""
    if is_frame(column) and column.shape[1] == 1:
        ((_, column),) = columns_of(column)
    if is_series(column):
        items = narwhals.from_native(column, series_only=True).to_list()
    elif isinstance(column, list | tuple):
        items = list(column)
    elif not isinstance(column, Tensor) and hasattr(column, "__array__"):
        array = np.asarray(column)
        if array.dtype.kind not in "OUT" or array.ndim == 0 or array.shape[1:] not in ((), (1,)):
            return None
        items = array.reshape(-1).tolist()
    else:
        return None
    return items if any(isinstance(item, str) for item in items) else None
