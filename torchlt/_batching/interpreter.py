"""Playing one trial's tape on all trials."""

import importlib
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchlt._batching.calls import Call, Unstackable, aten, map_tensors, tensors_in
from torchlt._batching.draws import Draws
from torchlt._batching.rules.elementwise import elementwise, is_elementwise
from torchlt._batching.site import RULES, Site
from torchlt._batching.tape import Tape

for _rules in ("convolutions", "norms", "products", "views"):
    importlib.import_module(f"torchlt._batching.rules.{_rules}")

# These factor a matrix or its transpose according to its layout, and their recorded backward passes assume which.
_READS_LAYOUT = {aten._linalg_det.default, aten._linalg_slogdet.default, aten._linalg_solve_ex.default}
_warn_of_loops = torch._C._functorch._set_vmap_fallback_warning_enabled  # type: ignore[attr-defined]


def run_batched(tape: Tape, inputs: Sequence[Tensor], draws: Draws | None = None) -> list[Tensor]:
    """The tape's outputs. Inputs and outputs have a first dimension of trials, or of 1 where trials share them.

    A tape with random calls needs ``draws``.
    """
    values = dict(zip(map(id, tape.inputs), inputs, strict=True))
    last_uses = {id(tensor): call for call in tape.calls for tensor in call.inputs + call.outputs}
    for output in tape.outputs:
        last_uses.pop(id(output), None)
    varying = set(values)
    memo: dict[Hashable, Any] = {}

    def value_of(tensor: Tensor) -> Tensor:
        return values[id(tensor)] if id(tensor) in values else tensor.detach()[None]

    for call in tape.calls:
        args, kwargs = call.mapped(value_of)
        trials = max(map(len, tensors_in((args, *kwargs.values()))), default=1)
        try:
            if call.is_random:
                assert draws is not None
                result = draws.stand_in(call, call.named(args, kwargs))
            else:
                result = _batched(Site(call, trials, memo, last_uses), args, kwargs, varying)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:  # the same call has run on one trial, so batching is the cause
            raise Unstackable(f"calls {call.op}, which cannot be batched") from error
        _store(call, result, values)
        if call.is_random or not varying.isdisjoint(map(id, call.inputs)):
            varying.update(map(id, call.outputs))
        for tensor in call.inputs + call.outputs:
            if last_uses.get(id(tensor)) is call:
                values.pop(id(tensor), None)
    return [value_of(output) for output in tape.outputs]


def _batched(site: Site, args: tuple[Any, ...], kwargs: dict[str, Any], varying: set[int]) -> Any:
    op = site.call.op
    if op in _READS_LAYOUT:
        raise Unstackable(f"calls {op}, which cannot be batched")
    if op._opname.endswith("_backward"):  # some of these do not broadcast their gradient
        args = (map_tensors(site.each, args[0]), *args[1:])
    rule = RULES.get(op, elementwise if is_elementwise(op) else None)
    result = NotImplemented if rule is None else rule(site, *args, **kwargs)
    if result is not NotImplemented:
        return result
    operands = list(tensors_in((args, *kwargs.values())))

    def one_trial(*tensors: Tensor) -> Any:
        remaining = iter(tensors)
        own_args, own_kwargs = site.call.mapped(lambda _: next(remaining))
        return op(*own_args, **own_kwargs)

    # A lone trial goes through vmap too, since a kernel may count on the layout that it was recorded with.
    pairs = zip(operands, site.call.inputs, strict=True)
    is_mapped = [len(operand) > 1 or (site.trials == 1 and id(old) in varying) for operand, old in pairs]
    if not any(is_mapped):
        return map_tensors(lambda tensor: tensor[None], one_trial(*(operand[0] for operand in operands)))
    dims = tuple(0 if mapped else None for mapped in is_mapped)
    operands = [operand if mapped else operand[0] for operand, mapped in zip(operands, is_mapped, strict=True)]
    # vmap loops over an operation that it cannot batch, which is what we would do instead.
    _warn_of_loops(False)
    try:
        results = torch.vmap(lambda *tensors: list(tensors_in(one_trial(*tensors))), dims)(*operands)
    finally:
        _warn_of_loops(True)
    return results[0] if isinstance(site.call.result, Tensor) else results


def _store(call: Call, result: Any, values: dict[int, Tensor]) -> None:
    for recorded, value in zip(call.outputs, tensors_in(result), strict=True):
        # Kernels differ in what they leave in a result that nothing reads, and some leave it empty.
        if recorded.numel() and (value.shape[1:] != recorded.shape or value.dtype != recorded.dtype):
            raise Unstackable(f"calls {call.op}, which gives another shape or dtype when it is batched")
        values[id(recorded)] = value
