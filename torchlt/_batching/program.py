"""Repeating a fixed computation with as few calls, and as little memory, as it needs."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch._ops import OpOverload

from torchlt._batching.calls import Call, Recorder, aten, has_tag, memory_of, tensors_in
from torchlt._batching.rules.elementwise import is_elementwise

_COPIES = {aten.clone.default, aten._to_copy.default}
# Some other operations resize the tensor that they are given to write to.
_WRITERS = {
    *("mm", "bmm", "baddbmm", "sum", "mean", "amax", "linalg_vector_norm", "index_select", "gather", "cat"),
    *("_softmax", "_log_softmax", "_softmax_backward_data", "_log_softmax_backward_data", "_native_batch_norm_legit"),
    *("max_pool2d_with_indices", "max_pool2d_with_indices_backward", "avg_pool2d", "avg_pool2d_backward"),
}
_BLANKS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}


class Program:
    """Calls ``compute`` once. Each call of the program then writes what it would return now to ``destinations``.

    ``varying`` are the tensors whose entries change between calls, and ``compute`` must change none of them. What does
    not depend on them is kept from the first time, and what no destination needs is left out. Views are made once, so
    only arithmetic remains, and it writes into buffers that are used again as soon as they are free.
    """

    def __init__(
        self, compute: Callable[[], Sequence[Tensor]], varying: Iterable[Tensor], destinations: Sequence[Tensor]
    ) -> None:
        with torch.no_grad(), _SteadyRecorder() as recorder:
            results = compute()
        calls = _changing(_needed(recorder.calls, results), set(map(memory_of, varying)))
        self.steps = _Plan(calls, results, destinations).steps

    def __call__(self) -> None:
        for step in self.steps:
            step()


class _SteadyRecorder(Recorder):
    """Keeps each tensor as it looked at the call, since a later call may change its shape in place."""

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.is_view or has_tag(op, torch.Tag.inplace_view):
            return op(*args, **kwargs or {})
        result = super().__torch_dispatch__(op, types, args, kwargs)
        call = self.calls.pop()
        if call.written or _made(call):
            results = [tensor.detach() for tensor in call.outputs]
            self.calls.append(Call(call.op, *call.mapped(Tensor.detach), results))
        return result


def _made(call: Call) -> list[Tensor]:
    """The results that have new memory."""
    given = set(map(memory_of, call.inputs))
    return [tensor for tensor in call.outputs if memory_of(tensor) not in given]


def _read(call: Call) -> list[Tensor]:
    """The arguments whose entries matter."""
    return [] if call.op._opname in _BLANKS or call.op._opname.startswith("new_") else call.inputs


def _needed(calls: Sequence[Call], results: Sequence[Tensor]) -> list[Call]:
    needed = set(map(memory_of, results))
    kept = []
    for call in reversed(calls):
        if not needed.isdisjoint(map(memory_of, call.outputs + call.written)):
            needed.update(map(memory_of, _read(call)))
            kept.append(call)
    return kept[::-1]


def _changing(calls: Sequence[Call], varying: set[int]) -> list[Call]:
    """The calls that must be repeated. Memory that is written in place has to be made afresh each time."""
    varying = varying | {memory_of(tensor) for call in calls for tensor in call.written}
    kept = []
    for call in calls:
        if not varying.isdisjoint(map(memory_of, _read(call) + call.outputs)):
            varying.update(map(memory_of, call.outputs))
            kept.append(call)
    return kept


class _Home:
    """The memory of a repeated call's result: a fixed buffer, or else wherever torch last put it."""

    def __init__(self, storage: UntypedStorage | None, first_byte: int = 0) -> None:
        self.storage, self.first_byte = storage, first_byte
        self.views: list[tuple[Tensor, tuple[Any, ...]]] = []

    def view(self, like: Tensor) -> Tensor:
        placing = (like.storage_offset() + self.first_byte // like.itemsize, like.shape, like.stride())
        view = like.new_empty(0)
        if self.storage is None:
            self.views.append((view, placing))
            return view
        return view.set_(self.storage, *placing)

    def move_to(self, result: Tensor) -> None:
        storage = result.untyped_storage()
        for view, placing in self.views:
            view.set_(storage, *placing)


class _Plan:
    """Gives each result of ``calls`` a home, and lists the calls on those homes as ``steps``."""

    def __init__(self, calls: Sequence[Call], results: Sequence[Tensor], destinations: Sequence[Tensor]) -> None:
        self.steps: list[Callable[[], object]] = []
        self.homes: dict[int, _Home] = {}
        self.free: dict[tuple[torch.device, int], list[_Home]] = defaultdict(list)
        self.last_uses = {memory_of(tensor): call for call in calls for tensor in _read(call) + call.outputs}
        read = set(self.last_uses)
        self.reserved: dict[int, _Home] = {}
        for result, destination in zip(results, destinations, strict=True):
            self.last_uses.pop(memory_of(result), None)
            if memory_of(destination) not in read and _fills_its_memory(result) and _same_layout(result, destination):
                first_byte = int(destination.storage_offset()) * destination.itemsize
                self.reserved.setdefault(memory_of(result), _Home(destination.untyped_storage(), first_byte))
        for call in calls:
            self._add(call)
        self._deliver(results, destinations)

    def _view(self, tensor: Tensor) -> Tensor:
        home = self.homes.get(memory_of(tensor))
        return tensor if home is None else home.view(tensor)

    def _add(self, call: Call) -> None:
        args, kwargs = call.mapped(self._view)
        made = _made(call)
        writer = _writing_overload(call.op) if len(made) == len(call.outputs) == len(call.op._schema.returns) else None
        if not made:
            self.steps.append(partial(call.op, *args, **kwargs))
        elif call.op._opname in _BLANKS:
            self._house(made[0])
        elif call.op is aten.new_zeros.default:
            self.steps.append(self._house(made[0]).zero_)
        elif call.op in _COPIES:
            self.steps.append(partial(self._house(made[0]).copy_, args[0]))
        elif writer is not None:
            names = [argument.name for argument in writer._schema.arguments if argument.is_out]
            buffers = [self._house(tensor, self._spent_input(call, tensor)) for tensor in made]
            self.steps.append(partial(writer, *args, **kwargs, **dict(zip(names, buffers, strict=True))))
        else:
            homes = [self.homes.setdefault(memory_of(tensor), _Home(None)) for tensor in call.outputs]
            self.steps.append(partial(_call_and_move, partial(call.op, *args, **kwargs), homes))
        self._release(call)

    def _spent_input(self, call: Call, output: Tensor) -> Tensor | None:
        """An argument that an elementwise call may overwrite, since nothing else needs it."""
        if not is_elementwise(call.op) or len(call.outputs) > 1 or not _fills_its_memory(output):
            return None
        for tensor in call.inputs:
            memory = memory_of(tensor)
            twins = [other for other in call.inputs if memory_of(other) == memory]
            alike = all(_same_layout(twin, output) and twin.stride() == tensor.stride() for twin in twins)
            alike = alike and _fills_its_memory(tensor)
            if alike and memory in self.homes and self.last_uses.get(memory) is call:
                return tensor
        return None

    def _house(self, tensor: Tensor, spent: Tensor | None = None) -> Tensor:
        size = tensor.untyped_storage().nbytes()
        if memory_of(tensor) in self.reserved:
            home = self.reserved[memory_of(tensor)]
        elif spent is not None:
            home = self.homes.pop(memory_of(spent))
            self.homes[memory_of(tensor)] = home
            return home.view(spent)  # torch allows an overlap only if even the idle strides agree
        elif self.free[tensor.device, size]:
            home = self.free[tensor.device, size].pop()  # the latest is the likeliest to be in the cache
        else:
            home = _Home(tensor.untyped_storage())
        self.homes[memory_of(tensor)] = home
        return home.view(tensor)

    def _release(self, call: Call) -> None:
        for tensor in call.inputs + call.outputs:
            memory = memory_of(tensor)
            home = self.homes.get(memory)
            if home is not None and home.storage is not None and self.last_uses.get(memory) is call:
                self.free[tensor.device, home.storage.nbytes()].append(home)
                del self.last_uses[memory]

    def _deliver(self, results: Sequence[Tensor], destinations: Sequence[Tensor]) -> None:
        copies = []
        overwritten = set(map(memory_of, destinations))
        for result, destination in zip(results, destinations, strict=True):
            source = self._view(result)
            if memory_of(result) in overwritten:  # another destination's old value
                held = torch.empty_like(result)
                self.steps.append(partial(held.copy_, source))
                source = held
            if source.data_ptr() != destination.data_ptr():
                copies.append(partial(destination.copy_, source))
        self.steps += copies


def _call_and_move(call: Callable[[], Any], homes: Sequence[_Home]) -> None:
    for home, result in zip(homes, tensors_in(call()), strict=True):
        home.move_to(result)


def _fills_its_memory(tensor: Tensor) -> bool:
    expanded = any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.nbytes == tensor.untyped_storage().nbytes() and not expanded


def _same_layout(first: Tensor, second: Tensor) -> bool:
    if (first.shape, first.dtype, first.device) != (second.shape, second.dtype, second.device):
        return False
    return all(a == b or size == 1 for size, a, b in zip(first.shape, first.stride(), second.stride(), strict=True))


@cache
def _writing_overload(op: OpOverload) -> OpOverload | None:
    """The overload that writes straight into given tensors. The generated ones compute elsewhere and then copy."""

    def signature(overload: OpOverload) -> list[tuple[str, str]]:
        return [(each.name, str(each.type)) for each in overload._schema.arguments if not each.is_out]

    if not is_elementwise(op) and op._opname not in _WRITERS:
        return None
    for name in op.overloadpacket.overloads():
        other: OpOverload = getattr(op.overloadpacket, name)
        buffers = [each for each in other._schema.arguments if each.is_out and str(each.type) == "Tensor"]
        direct = torch.Tag.generated not in other.tags and len(buffers) == len(op._schema.returns) > 0
        if direct and signature(other) == signature(op):
            return other
    return None
