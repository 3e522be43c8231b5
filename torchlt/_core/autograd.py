"""What hand-written backward passes share."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack


def refuse_second_derivative(what: str, remedy: str = "") -> None:
    """Call in a backward pass whose result has no graph, so that ``create_graph=True`` cannot give silent zeros."""
    if torch.is_grad_enabled():
        raise RuntimeError(f"{what} gives first derivatives only, so create_graph=True cannot work{remedy}")


def in_transform() -> bool:
    """Whether a transform of ``torch.func`` is running, under which values cannot always be read."""
    return torch._C._are_functorch_transforms_active()


def is_transformed(tensor: torch.Tensor) -> bool:
    """Whether a transform of ``torch.func`` follows this tensor."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


@contextmanager
def outside_transforms() -> Iterator[None]:
    """For making constants that outlast the call: inside a transform each new tensor is tied to it."""
    with temporarily_clear_interpreter_stack():
        yield
