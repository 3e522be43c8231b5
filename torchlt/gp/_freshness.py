"""Telling whether anything in a model has changed since its posterior was computed."""

from typing import Any

import torch
from torch import Tensor, nn


def settings_of(model: nn.Module) -> list[Any]:
    """Every tensor and plain setting in a model, and the identity of each of its modules."""
    settings: list[Any] = []
    for module in model.modules():
        settings.append(id(module))
        for held in (vars(module), module._parameters, module._buffers):
            settings += [value for value in held.values() if isinstance(value, Tensor | float | int | str)]
    return settings


def copied(settings: list[Any]) -> list[Any]:
    return [item.detach().clone() if isinstance(item, Tensor) else item for item in settings]


def are_same(first: list[Any], second: list[Any]) -> bool:
    differences: list[Tensor] = []  # of tensors on a card, to be read in one wait

    def may_be_same(a: Any, b: Any) -> bool:
        if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
            return type(a) is type(b) and bool(a == b)
        if a.device != b.device or a.dtype != b.dtype:
            return False
        if a.is_cpu or a.shape != b.shape:
            return a.equal(b)
        differences.append(a.ne(b).flatten())
        return True

    if len(first) != len(second) or not all(map(may_be_same, first, second)):
        return False
    return not (differences and torch.cat(differences).any())
