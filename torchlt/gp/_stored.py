"""The description that a model's state_dict holds beside its tensors."""

import ast
from typing import Any

import gpytorch
import torch
from torch import Tensor, nn

FORMAT = 2


def written_description(description: dict[str, Any]) -> Tensor:
    """As bytes, since much code expects every value of a state_dict to be a tensor."""
    return torch.frombuffer(bytearray(repr(description).encode()), dtype=torch.uint8)


def read_description(state: Tensor | dict[str, Any]) -> dict[str, Any]:
    """Version 1 stored a dictionary, or nothing."""
    return state if isinstance(state, dict) else ast.literal_eval(bytes(state.byte().tolist()).decode())


def transforms_of(model: nn.Module) -> dict[str, str]:
    """The name of what each constraint makes of its raw parameter."""
    constraints = (
        (name, part) for name, part in model.named_modules() if isinstance(part, gpytorch.constraints.Interval)
    )
    transforms = {name: part._transform for name, part in constraints}
    return {name: getattr(each, "__name__", type(each).__name__).lower() for name, each in transforms.items()}


def require_same_form(description: dict[str, Any], model: nn.Module) -> None:
    """Refuse a state_dict whose values the model would misread."""
    if description.get("format", 1) > FORMAT:
        raise ValueError("this state_dict was written by a later version of torchlt; upgrade to load it")
    own = transforms_of(model)
    for name, stored in description.get("transforms", {}).items():
        if own.get(name, stored) != stored:
            raise ValueError(
                f"{name} stored its raw values for {stored}, and this model would read them through {own[name]}; "
                "load into a model that is built as the stored one was"
            )
