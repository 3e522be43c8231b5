"""Whether models differ in nothing but the values of their parameters and buffers."""

from types import FunctionType
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

_CONTAINERS = {"_parameters", "_buffers", "_modules"}
_Met = dict[int, int]
"""A number for each tensor met so far, by its id, since both models must tie the same weights."""


def state_of(model: nn.Module) -> dict[str, Tensor]:
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


def difference(first: nn.Module, second: nn.Module) -> str | None:
    """The name of something else in which they differ, if there is one."""
    return _difference(first, second, ({}, {}))


def _difference(first: nn.Module | None, second: nn.Module | None, met: tuple[_Met, _Met]) -> str | None:
    if first is None or second is None or type(first) is not type(second):
        return None if first is second else f"the class of their {type(first).__name__}"
    ours, theirs = vars(first), vars(second)
    if ours.keys() != theirs.keys() or first._modules.keys() != second._modules.keys():
        return f"the attributes of their {type(first).__name__}"
    for name, value in ours.items():
        if name not in _CONTAINERS and value is not theirs[name] and not are_equal(value, theirs[name]):
            return f"{type(first).__name__}.{name}"
    if _outline(first, met[0]) != _outline(second, met[1]):
        return f"the tensors of their {type(first).__name__}"
    for pair in zip(first._modules.values(), second._modules.values(), strict=True):
        if (found := _difference(*pair, met)) is not None:
            return found
    return None


def _outline(module: nn.Module, met: _Met) -> list[object]:
    outline: list[object] = []
    for name, tensor in [*module._parameters.items(), *module._buffers.items()]:
        outline.append(name)
        if tensor is not None and not is_lazy(tensor):
            outline += [tensor.shape, tensor.dtype, tensor.requires_grad, met.setdefault(id(tensor), len(met))]
    return outline


def are_equal(first: Any, second: Any) -> bool:
    """Equality of plain attributes. What cannot be compared counts as different."""
    if type(first) is not type(second):
        return False
    if isinstance(first, dict):
        return not (first or second) or are_equal(list(first.items()), list(second.items()))
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(are_equal, first, second))
    if isinstance(first, Tensor):
        return not first.requires_grad and first.device == second.device and first.equal(second)
    if isinstance(first, FunctionType):  # a lambda that is made anew for each model
        captures = first.__closure__ or first.__defaults__ or first.__kwdefaults__
        return first is second or (first.__code__ is second.__code__ and not captures)
    return first is second or (first == second) is True
