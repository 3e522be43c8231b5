"""A scheduler's settings for every step, worked out once for all trials."""

from typing import Any

import torch

from torchlt._batching import PythonState, Unstackable, watching
from torchlt._batching.calls import tensors_in
from torchlt._ensemble import optimizers
from torchlt._ensemble.method import Method, reads_loss

Schedule = list[list[dict[str, Any]]]
"""For each step and each of the optimiser's groups, its settings. It is empty if they never change."""


def work_out(method: Method, optimizer: torch.optim.Optimizer, steps: int) -> Schedule:
    """Run the scheduler to the end on a throwaway model's optimiser, whose parameters have gradients."""
    if method.make_scheduler is None:
        return []
    state = PythonState([method.make_scheduler])
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    members = _members(optimizer)
    with watching(parameters) as calls:
        scheduler = method.new_scheduler(optimizer, steps)
    if scheduler is None:
        return []
    if reads_loss(scheduler):
        raise Unstackable("reads the loss")
    optimizer.step()
    gradients = [parameter.grad for parameter in parameters]
    moments = [value for entries in optimizer.state.values() for value in entries.values()]
    own = list(tensors_in([parameters, gradients, moments]))
    before = PythonState([optimizer.state], own)
    schedule = []
    with watching(own) as later_calls:
        for _ in range(steps):
            schedule.append(optimizers.group_settings(optimizer))
            scheduler.step()
    if any(call.is_random for call in calls + later_calls) or state.moved_stream() is not None:
        raise Unstackable("draws random numbers")
    touched = not set(map(id, own)).isdisjoint(id(tensor) for call in later_calls for tensor in call.inputs)
    if touched or before.change() or members != _members(optimizer) or not optimizers.is_elementwise(optimizer):
        raise Unstackable("does more than set the optimiser's rates")
    return schedule


def _members(optimizer: torch.optim.Optimizer) -> list[list[tuple[int, bool]]]:
    return [[(id(each), each.requires_grad) for each in group["params"]] for group in optimizer.param_groups]
