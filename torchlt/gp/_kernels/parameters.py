"""Evaluating a kernel at parameters that it no longer holds, as a backward pass after ``functional_call`` must."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from gpytorch.kernels import Kernel
from torch import Tensor, nn

Result = TypeVar("Result")


def at_parameters(
    function: Callable[[Kernel, Tensor], Result], kernel: Kernel, parameters: dict[str, Tensor], x: Tensor
) -> Result:
    """``function(kernel, x)``, with these in place of the kernel's named parameters."""
    named = {f"kernel.{name}": tensor for name, tensor in parameters.items()}
    return cast(Result, torch.func.functional_call(_Caller(kernel), named, (function, x)))


class _Caller(nn.Module):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__()
        self.kernel = kernel

    def forward(self, function: Callable[[Kernel, Tensor], Any], x: Tensor) -> Any:
        return function(self.kernel, x)
