"""A rehearsal on throwaway models. It records a step for stacking or finds why it cannot, and measures memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from torchlt._batching import Draws, Mapped, PythonState, Tape, Unstackable, check_replay, record, run_batched, watching
from torchlt._batching.rules.convolutions import patch_bytes
from torchlt._batching.site import memory_order
from torchlt._ensemble import optimizers
from torchlt._ensemble.likeness import difference, state_of
from torchlt._ensemble.method import Method, trained_parameters
from torchlt._ensemble.schedule import Schedule, work_out
from torchlt._predictors import Feed, copy_of
from torchlt._random import reseed

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_SHAPE_CHECKS = 8


@dataclass(frozen=True)
class Script:
    """One trial's training, in the form that can be stacked."""

    augment: Tape | None
    """From a batch to a batch. Without one, the augmentation is called for each trial."""
    step: Tape
    """From inputs, targets and the state to the gradients of ``layouts`` and the state again."""
    layouts: dict[str, list[int]]
    """For each parameter that gets a gradient, the order in memory in which that comes."""
    changed: list[str]
    """What a forward pass writes to, such as running statistics."""
    optimizer: torch.optim.Optimizer
    groups: list[list[str]]
    schedule: Schedule


class Rehearsal:
    """Tries two fresh models on one batch. Errors in the user's own code surface here, from plain calls."""

    def __init__(self, method: Method, x: Tensor, y: Tensor, steps: int) -> None:
        reseed(0, x.device)  # so that no block's findings depend on which block came first
        self.method = method
        self.script: Script | None = None
        self.obstacle: str | None = None
        """Why trials, or their augmentation alone, must run one by one."""
        first, second = method.new_model(), method.new_model()
        self.reference = method.new_model()
        """A model as it was built, to which the script applies."""
        _check_fresh(first, second)
        # Parts that trials share, such as a frozen backbone, would be moved and would pool their statistics.
        stateful = {id(module) for module in first.modules() if module._parameters or module._buffers}
        self._shares_parts = any(id(module) in stateful for module in second.modules())
        unlike = difference(first, second) or difference(first, self.reference)
        self.model, self._twin = (self.own(model).to(x.device) for model in (first, second))
        self.roots: list[object] = [method.augment, method.make_scheduler]
        """The user's objects that all trials run."""
        own_tensors = state_of(self.model).values()
        self._states = {"the model": PythonState([self.model], own_tensors), "augment": PythonState([method.augment])}
        shared = PythonState(self.roots)
        try:
            x = Feed(self.model).cast(x)
            inputs = method.augmented(x)
            self._measure(inputs, y)
            if unlike is not None:
                raise Unstackable(f"the models differ in {unlike}")
            self.script = self._record(x, inputs, y, steps)
            self.example_bytes += patch_bytes(self.script.step) // len(x)
        except Unstackable as obstacle:
            self.obstacle = str(obstacle)
        finally:
            for state in [shared, *self._states.values()]:
                state.restore()
        self.objective = Mapped(method.loss.objective, self.roots)
        self.python = PythonState([*self.roots, self.model], state_of(self.model).values())
        """What trials share, such as a loss that counts its calls, as each should find it."""

    def own(self, model: nn.Module) -> nn.Module:
        """Make a model safe to train alone."""
        if not self._shares_parts:
            return model
        return copy_of(model, {id(parameter): parameter for parameter in trained_parameters(model)})

    def _measure(self, inputs: Tensor, y: Tensor) -> None:
        saved: list[int] = []
        weights = {tensor.untyped_storage().data_ptr() for tensor in self.model.parameters() if not is_lazy(tensor)}

        def note(tensor: Tensor) -> Tensor:
            if tensor.layout == torch.strided and tensor.untyped_storage().data_ptr() not in weights:
                saved.append(tensor.nbytes)
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            prediction = Feed(self.model).predict(inputs.clone())
        loss = self.method.loss.loss_for(prediction, y)
        self.roots.append(loss)
        self._states["the loss"] = PythonState([loss])
        if not self.method.loss.objective(prediction, y.clone()).requires_grad:
            raise ValueError("the loss has no gradient to train on; use a smooth one, such as BCEWithLogitsLoss")
        self.state_bytes = sum(tensor.nbytes for tensor in state_of(self.model).values())
        self.example_bytes = (sum(saved) + prediction.nbytes) // len(inputs)

    def _record(self, x: Tensor, inputs: Tensor, y: Tensor, steps: int) -> Script:
        if _has_hooks(self.model):
            raise Unstackable("the model has hooks")
        optimizer = self.method.make_optimizer(list(self.model.parameters()))
        if not optimizers.is_elementwise(optimizer):
            raise Unstackable(f"the optimiser, {type(optimizer).__name__}, may tie entries together")
        self._refuse_python_state()
        augment = self._record_augment(x, inputs)
        state = state_of(self.model)
        with _blaming("the model or the loss"):
            arguments = [inputs.clone(), y.clone(), *state.values()]
            step = record(partial(self._step, self.model, *arguments[:2]), arguments)
            arguments = [inputs.roll(1, 0), y.roll(1, 0), *state_of(self._twin).values()]
            check_replay(step, partial(self._step, self._twin, *arguments[:2]), arguments)
            given, results = _on_a_pair(step)
        self._refuse_python_state()

        names = {id(tensor): name for name, tensor in state.items()}
        with_gradients = [names[id(each)] for each in trained_parameters(self.model) if each.grad is not None]
        gradients, afterwards = results[: len(with_gradients)], results[len(with_gradients) :]
        layouts = {name: memory_order(slope[0]) for name, slope in zip(with_gradients, gradients, strict=True)}
        changed = [name for name, old, new in zip(state, given[2:], afterwards, strict=True) if new is not old]
        if any(id(each) not in names for group in optimizer.param_groups for each in group["params"]):
            raise Unstackable("the optimiser has parameters that are not the model's")
        groups = [[names[id(each)] for each in group["params"]] for group in optimizer.param_groups]
        with _blaming("the scheduler"):
            schedule = work_out(self.method, optimizer, steps)
        return Script(augment, step, layouts, changed, optimizer, groups, schedule)

    def _step(self, model: nn.Module, inputs: Tensor, targets: Tensor) -> list[Tensor]:
        trained = trained_parameters(model)
        self.method.backward(Feed(model), trained, inputs, targets)
        return [*(each.grad for each in trained if each.grad is not None), *state_of(model).values()]

    def _record_augment(self, x: Tensor, inputs: Tensor) -> Tape | None:
        if self.method.augment is None:
            return Tape([x], [], [x])
        try:
            with _blaming("augment"):
                tape = record(lambda: [self.method.augmented(x)], [x])
                other = x.roll(1, 0)
                check_replay(tape, lambda: [self.method.augmented(other)], [other])
                if (stream := self._states["augment"].moved_stream()) is not None:
                    raise Unstackable(f"draws from a stream of its own, {stream}")
                _on_a_pair(tape)
            return tape
        except Unstackable as obstacle:
            self.obstacle = str(obstacle)
        samples = (self.method.augmented(x) for _ in range(_SHAPE_CHECKS))
        if any((sample.shape, sample.dtype) != (inputs.shape, inputs.dtype) for sample in samples):
            raise Unstackable("augment gives batches of several shapes")
        return None

    def _refuse_python_state(self) -> None:
        """A recording runs the Python once, for all trials and steps."""
        for owner, state in self._states.items():
            if (name := state.change(streams=owner != "augment")) is not None:
                raise Unstackable(f"{owner} changes its Python state as it runs, in {name}")


_LATEST: ContextVar[dict[object, Rehearsal] | None] = ContextVar("latest rehearsal", default=None)


@contextmanager
def sharing_rehearsals() -> Iterator[None]:
    """Let the blocks of one experiment share a rehearsal, which takes as long as tens of steps."""
    token = _LATEST.set({})
    try:
        yield
    finally:
        _LATEST.reset(token)


def rehearse(method: Method, x: Tensor, y: Tensor, steps: int) -> Rehearsal:
    latest = _LATEST.get()
    if latest is None:
        return Rehearsal(method, x, y, steps)
    kind = (id(method), steps, x.device, x.shape, x.dtype, y.shape, y.dtype)
    if kind not in latest or latest[kind].python.change(streams=False) is not None:
        latest.clear()
        latest[kind] = Rehearsal(method, x, y, steps)
    return latest[kind]


def _on_a_pair(tape: Tape) -> tuple[list[Tensor], list[Tensor]]:
    """Batch a tape over two trials, and return what went in and what came out."""
    given = [torch.stack([tensor.detach()] * 2) for tensor in tape.inputs]
    keys = torch.arange(2, device=given[0].device)
    with torch.no_grad(), watching([*given, keys]):
        return given, run_batched(tape, given, Draws(keys) if tape.is_random else None)


@contextmanager
def _blaming(culprit: str) -> Iterator[None]:
    try:
        yield
    except Unstackable as obstacle:
        raise Unstackable(f"{culprit} {obstacle}") from obstacle


def _check_fresh(first: nn.Module, second: nn.Module) -> None:
    trained = set(map(id, trained_parameters(first)))
    if not trained:
        raise ValueError("make_model must return a module with parameters to train")
    if not trained.isdisjoint(map(id, second.parameters())):
        raise ValueError(
            "make_model must build a new module at each call, but two calls share parameters; "
            "to start every trial from one model, return copy.deepcopy(model)"
        )


def _has_hooks(model: nn.Module) -> bool:
    on_modules = any(getattr(module, hooks) for module in model.modules() for hooks in _HOOKS)
    return on_modules or any(p._backward_hooks or p._post_accumulate_grad_hooks for p in model.parameters())
