"""A differentiable sum over a stream, in bounded memory."""

from typing import Any

import torch
from torch import Tensor

from torchlt._core.autograd import refuse_second_derivative
from torchlt._data.batches import CHUNK_BYTES

_LEAST_BATCH_BYTES = 2**15  # a graph's nodes take memory however small its tensors are


class StreamedSum:
    """Keeps autograd's graph while the data is small. Past that it keeps only the gradient so far, if it can."""

    def __init__(self) -> None:
        self._open: Tensor | float = 0.0
        self._open_bytes = 0
        self._closed: Tensor | float = 0.0
        self._gradients: dict[Tensor, Tensor] = {}
        self._first_node = torch._C._autograd._get_sequence_nr()
        self._streams = not torch._C._are_functorch_transforms_active()

    def make_room(self, input_bytes: int) -> None:
        """Call before building the next term's graph."""
        input_bytes = max(input_bytes, _LEAST_BATCH_BYTES)
        if self._open_bytes + input_bytes > CHUNK_BYTES and self._streams:
            self._close()
        self._open_bytes += input_bytes

    def add(self, term: Tensor) -> None:
        self._open = self._open + term

    def total(self) -> Tensor:
        if not self._gradients:
            return self._open if isinstance(self._open, Tensor) else torch.zeros((), device="cpu")
        closed: Tensor = _KnownGradients.apply(self._closed, list(self._gradients.values()), *self._gradients)
        return closed + self._open

    def _close(self) -> None:
        if not (isinstance(self._open, Tensor) and self._open.requires_grad):
            return
        nodes = _graph(self._open)
        leaves = [node.variable for node in nodes if node.name() == "torch::autograd::AccumulateGrad"]
        # The caller may want gradients to its own intermediate tensors, and a hook must see its gradient once.
        if any(node._sequence_nr() < self._first_node for node in nodes) or any(
            leaf._backward_hooks for leaf in leaves
        ):
            self._streams = False
            return
        # The loader's part of the graph may serve later batches too.
        gradients = torch.autograd.grad(self._open, leaves, retain_graph=True, materialize_grads=True)
        for leaf, gradient in zip(leaves, gradients, strict=True):
            # Half-precision sums would stall.
            gradient = gradient.to(torch.promote_types(gradient.dtype, torch.float32))
            self._gradients[leaf] = self._gradients[leaf] + gradient if leaf in self._gradients else gradient
        self._closed, self._open, self._open_bytes = self._closed + self._open.detach(), 0.0, 0


def _graph(output: Tensor) -> list[Any]:
    seen: dict[Any, None] = {}
    pending: list[Any] = [output.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen[node] = None
            pending.extend(parent for parent, _ in node.next_functions)
    return list(seen)


class _KnownGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, gradients: list[Tensor], *leaves: Tensor) -> Tensor:
        ctx.gradients = gradients
        return value.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative(
            "a streamed empirical risk", "; pass the data as a tuple (x, y) with batch_size=len(x)"
        )
        return None, None, *(gradient * upstream.to(gradient.device) for gradient in ctx.gradients)
