"""Calling a model as its user would."""

import inspect
import itertools
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from torchlt._core.inputs import TensorLike, as_tensor, is_frame, is_series
from torchlt._data import rows
from torchlt._evaluation.modes import modules_within, owner_of
from torchlt._evaluation.outputs import Output, UnclearOutput, numbers_or_text, picked

Model: TypeAlias = Callable[..., TensorLike]
"""An ``nn.Module``, or any callable from a batch of inputs to a prediction for each."""
Inputs: TypeAlias = tuple[rows.Tree, ...]

# Each is tried only if the model cannot take the one before.
_FORMS = ("as they came", "tensors", "floats cast", "indices widened", "all cast", "arrays")
_ABOUT_THE_CALL = re.compile(r"dtype|[Ss]calar ?[Tt]ype|Input type|not implemented for|argument")


class _Way(NamedTuple):
    form: str
    style: str


_WAYS_OF_MODULES: WeakKeyDictionary[nn.Module, dict[object, _Way]] = WeakKeyDictionary()


class Feed:
    """Hands a model copies of its inputs on its device, changed no more than it needs, and picks out its predictions.

    Whether a model can take some inputs is found by calling it, and the way that works is remembered. With no model,
    the inputs are outputs already.
    """

    output: Output = None
    has_fresh_inputs = False
    """Whether nobody will write to the inputs again, as with a DataLoader's own batches."""

    def __init__(self, model: Model | None, output: Output = None) -> None:
        if not callable(model) and callable(getattr(model, "predict", None)):
            model = model.predict  # type: ignore[attr-defined]
        if model is not None and (not callable(model) or isinstance(model, type)):
            raise TypeError(f"model must be an nn.Module or a callable from inputs to predictions, got {model!r}")
        uncompiled = getattr(model, "_orig_mod", model)
        if isinstance(uncompiled, nn.parallel.DistributedDataParallel):  # its forward is a collective call
            model = uncompiled.module
        self.model, self.module, self.output = model, owner_of(model), output
        first = _first_float([] if self.module is None else [self.module])
        self.device: torch.device | None = None if first is None else first.device
        self.dtype: torch.dtype | None = None if first is None else first.dtype
        self.latest_kind: type | None = None
        """The type of the model's latest whole output."""

    def predict(self, x: Tensor, stand_in: Model | None = None) -> Tensor:
        return as_tensor(self.call((x,), len(x), stand_in), "the model's output")

    def call(self, inputs: Inputs, length: int, stand_in: Model | None = None) -> Tensor | list[str]:
        """The predictions for a batch of ``length`` rows. ``stand_in`` is called in the model's place."""
        if self.model is None:
            return self._predictions(inputs[0] if len(inputs) == 1 else inputs, length)
        kind, failures = self._kind(inputs), []
        for way in self._candidates(inputs, self._ways.get(kind)):
            try:
                convert = partial(self._converted, way.form)
                args, kwargs = self._arranged(tuple(rows.map_leaves(convert, part) for part in inputs), way.style)
                predictions = self._predictions((stand_in or self.model)(*args, **kwargs), length)
            except (torch.OutOfMemoryError, MemoryError, UnclearOutput):
                raise
            except Exception as error:
                failures.append(error)
            else:
                self._ways[kind] = way
                return predictions
        raise next((error for error in failures if not _ABOUT_THE_CALL.search(str(error))), failures[0])

    def form_taken(self, inputs: Inputs) -> Callable[[rows.Tree], rows.Tree]:
        """A function that puts inputs like those of an earlier call in the form that the model took then."""
        form = self._ways[self._kind(inputs)].form
        return partial(rows.map_leaves, partial(self._converted, form, copy=False))

    def _kind(self, inputs: Inputs) -> object:
        return self.dtype, *map(type, inputs), *[_outline(leaf) for part in inputs for leaf in rows.leaves(part)]

    @cached_property
    def _ways(self) -> dict[object, _Way]:
        is_hashable_module = isinstance(self.model, nn.Module) and type(self.model).__hash__ is object.__hash__
        return _WAYS_OF_MODULES.setdefault(self.model, {}) if is_hashable_module else {}  # type: ignore[arg-type]

    @cached_property
    def _working_dtype(self) -> torch.dtype:
        hidden = _first_float(modules_within(self.model))
        return torch.get_default_dtype() if hidden is None else hidden.dtype

    def _candidates(self, inputs: Inputs, known: _Way | None) -> Iterator[_Way]:
        if known is not None:
            yield known
        styles = ["positions"]
        if isinstance(inputs[-1], dict):
            styles = ["keywords", "positions", "spread" if len(inputs[-1]) == 1 else "known keywords"]
        elif isinstance(inputs[-1], tuple):
            styles.append("spread")
        elif self.module is not None and len(inputs) == 1 and _is_vector(inputs[0]):
            styles.append("column")
        forms: list[str] = []
        outcomes: list[list[object]] = []
        sample = rows.leaves(rows.take(inputs, slice(1)))
        for form in _FORMS if self.module is None else _FORMS[1:-1]:
            try:
                outcome = [_outline(self._converted(form, leaf)) for leaf in sample]
            except (TypeError, ValueError):  # the attempt will give this error, which names the column
                outcome = []
            if outcome not in outcomes:
                forms.append(form)
                outcomes.append(outcome)
        yield from (_Way(form, style) for form in forms for style in styles if (form, style) != known)

    def _converted(self, form: str, leaf: Any, copy: bool = True) -> Any:
        """A leaf in some form. It is a copy, since a model may change its inputs in place."""
        if not isinstance(leaf, Tensor):
            is_table = is_frame(leaf) or is_series(leaf) or hasattr(leaf, "tocsr")
            if form == "arrays" or (form == "as they came" and is_table):
                return _copied(leaf)
            if not is_table and not isinstance(leaf, list | np.ndarray):
                return leaf
            try:
                leaf = as_tensor(leaf, "x")
            except (TypeError, ValueError):
                if is_frame(leaf) and self.module is not None:
                    raise
                return _copied(leaf)  # text, or rows of several shapes
        elif leaf.dtype in (torch.uint16, torch.uint32, torch.uint64):
            leaf = as_tensor(leaf, "x")
        dtype = leaf.dtype
        if form == "all cast" or (form in ("floats cast", "indices widened") and leaf.is_floating_point()):
            dtype = self._working_dtype
        elif form == "indices widened" and dtype != torch.bool:
            dtype = torch.int64
        return sent(leaf, self.device, dtype, copy=copy, is_fresh=self.has_fresh_inputs)

    def _arranged(self, inputs: Inputs, style: str) -> tuple[Inputs, dict[str, Any]]:
        if style == "positions":
            return inputs, {}
        *first, last = inputs
        if style == "column":
            return (last[:, None],), {}
        if style == "spread":
            return (*first, *(last.values() if isinstance(last, dict) else last)), {}
        if style == "known keywords":  # a batch may carry ids or raw text too
            names = inspect.signature(getattr(self.model, "forward", self.model)).parameters  # type: ignore[arg-type]
            last = {name: value for name, value in last.items() if name in names}
        return tuple(first), last

    def _predictions(self, output: Any, length: int) -> Tensor | list[str]:
        self.latest_kind = type(output)
        predictions = numbers_or_text(picked(output, self.output), "the model's output")
        if isinstance(predictions, Tensor) and predictions.ndim == 0 and length == 1:  # a model that ends in squeeze()
            predictions = predictions[None]
        if rows.length(predictions) != length:
            shape = tuple(predictions.shape) if isinstance(predictions, Tensor) else (len(predictions),)
            raise ValueError(f"the model must give a row for each example, got shape {shape} for {length} examples")
        return predictions


def sent(
    values: Tensor,
    device: torch.device | None,
    dtype: torch.dtype | None = None,
    *,
    copy: bool = False,
    is_fresh: bool = False,
) -> Tensor:
    """``values.to(...)``, but a copy to a card does not wait for its queue where that is safe."""
    # Pageable memory has been read when the call returns. Pinned memory is read later, so nobody may write to it.
    goes_to_card = device is not None and device.type == "cuda" and values.is_cpu
    return values.to(device, dtype, non_blocking=goes_to_card and (is_fresh or not values.is_pinned()), copy=copy)


def _outline(leaf: Any) -> object:
    if isinstance(leaf, Tensor):
        return leaf.dtype, leaf.ndim == 1
    return type(leaf), str(getattr(leaf, "dtype", ""))


def _is_vector(leaf: Any) -> bool:
    return is_series(leaf) or (
        isinstance(leaf[0], int | float) if isinstance(leaf, list) else getattr(leaf, "ndim", 0) == 1
    )


def _copied(leaf: Any) -> Any:
    if isinstance(leaf, list):
        return [item.clone() if isinstance(item, Tensor) else item for item in leaf]
    for method in ("copy", "clone"):
        with suppress(AttributeError):
            return getattr(leaf, method)()
    return leaf


def _first_float(modules: list[nn.Module]) -> Tensor | None:
    tensors = (tensor for module in modules for tensor in itertools.chain(module.parameters(), module.buffers()))
    return next((tensor for tensor in tensors if tensor.is_floating_point()), None)
