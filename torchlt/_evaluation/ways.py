"""The ways in which a model might take a batch, from the least altered to the most."""

import inspect
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from torchlt._core.inputs import is_series
from torchlt._data import rows

Inputs: TypeAlias = tuple[rows.Tree, ...]
Style: TypeAlias = Literal["positions", "keywords", "known keywords", "spread", "column"]
Casts: TypeAlias = tuple[torch.dtype | None, ...]

_ABOUT_TYPES = re.compile(
    r"type|not implemented for|float|double|half|\b(long|bool|byte|int|integers?)\b", re.IGNORECASE
)
_MOST_CASTS = 64


class Way(NamedTuple):
    as_tensors: bool
    """Whether arrays, lists of numbers and tables become tensors."""
    casts: Casts
    """A dtype for each leaf that needs one. Empty if none does."""
    style: Style


def is_about_types(error: Exception) -> bool:
    """Whether a cast might cure this error. Any other is the model's own, and must reach the user."""
    return not isinstance(error, OSError) and _ABOUT_TYPES.search(str(error)) is not None


def casts_for(leaves: Sequence[Any], dtype: torch.dtype) -> Iterator[Casts]:
    """Casts that change ever more leaves. Floats go to ``dtype`` together, and an integer to int64 or ``dtype``."""
    given = [leaf.dtype if isinstance(leaf, Tensor) else None for leaf in leaves]
    floats = [dtype if kind is not None and kind.is_floating_point and kind != dtype else None for kind in given]
    integers = [place for place, kind in enumerate(given) if kind is not None and not kind.is_floating_point]

    def choices() -> Iterator[dict[int, torch.dtype]]:
        for count in range(len(integers) + 1):
            for places in itertools.combinations(integers, count):
                options = [
                    [dtype] if given[place] in (torch.int64, torch.bool) else [torch.int64, dtype] for place in places
                ]
                yield from (dict(zip(places, kinds, strict=True)) for kinds in itertools.product(*options))

    for choice in itertools.chain(itertools.islice(choices(), _MOST_CASTS), [dict.fromkeys(integers, dtype)]):
        if any(casts := tuple(choice.get(place, cast) for place, cast in enumerate(floats))):
            yield casts


def styles_for(model: Any, inputs: Inputs, is_module: bool) -> list[Style]:
    """What the model's signature allows. No input is dropped that the model has a parameter for."""
    last = inputs[-1]
    if isinstance(last, tuple):
        return ["positions", "spread"]
    if not isinstance(last, dict):
        return ["positions", "column"] if is_module and len(inputs) == 1 and _is_vector(last) else ["positions"]
    whole: list[Style] = ["positions", "spread"] if len(last) == 1 else ["positions"]
    if (signature := _signature(model)) is None:
        return ["keywords", *whole]
    if _binds(signature, *arranged(model, inputs, "keywords")):
        return ["keywords"] if signature.parameters.keys() & last.keys() else ["keywords", *whole]
    args, known = arranged(model, inputs, "known keywords")
    return ["known keywords"] if known and _binds(signature, args, known) else whole


def arranged(model: Any, inputs: Inputs, style: Style) -> tuple[Inputs, dict[str, Any]]:
    """The arguments and keywords of a call."""
    if style == "positions":
        return inputs, {}
    *first, last = inputs
    if style == "column":
        return (last[:, None],), {}
    if style == "spread":
        return (*first, *(last.values() if isinstance(last, dict) else last)), {}
    if style == "known keywords" and (signature := _signature(model)) is not None:  # a batch may carry ids or raw text
        last = {name: value for name, value in last.items() if name in signature.parameters}
    return tuple(first), last


def _signature(model: Any) -> inspect.Signature | None:
    model = getattr(model, "_orig_mod", model)
    try:
        return inspect.signature(model.forward if isinstance(model, torch.nn.Module) else model)
    except (TypeError, ValueError):  # compiled code may have none
        return None


def _binds(signature: inspect.Signature, args: Inputs, kwargs: dict[str, Any]) -> bool:
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _is_vector(leaf: Any) -> bool:
    if isinstance(leaf, list):
        return isinstance(leaf[0], int | float)
    return is_series(leaf) or getattr(leaf, "ndim", 0) == 1
