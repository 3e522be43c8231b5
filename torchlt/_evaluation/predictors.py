"""Models as functions of data: one model, or one for each trial."""

import copy
import functools
import itertools
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Generic, TypeAlias, TypeVar

import torch
from torch import Tensor, nn

from torchlt._core.inputs import TensorLike, as_tensor

Model: TypeAlias = Callable[[Tensor], TensorLike]
"""An ``nn.Module``, or any callable from a batch of inputs to a prediction for each."""
M = TypeVar("M", bound=Model)


def _taking_arrays(method: Callable[[Any, Tensor], Tensor]) -> Callable[[Any, TensorLike], Tensor]:
    @functools.wraps(method)
    def call(self: Any, x: TensorLike) -> Tensor:
        return method(self, as_tensor(x, "x"))

    return call


class Predictors(ABC):
    """What a learner returns: a predictor for each trial. Callers may pass arrays or lists; methods get tensors."""

    diverged: Tensor | None = None
    """Which trials' fits failed, if the learner can tell."""
    example_bytes: int = 0
    """The memory that one predictor uses on one example, beyond the input."""
    one_by_one: str | None = None
    """Why trials, or their augmentation, ran one after another, if a learner that stacks them could not."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for name in vars(cls).keys() & {"__call__", "on_shared"}:
            setattr(cls, name, _taking_arrays(vars(cls)[name]))

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __call__(self, x: Tensor) -> Tensor:
        """Map inputs (trials, m, ...) to predictions (trials, m, ...), each trial on its own rows."""

    @_taking_arrays
    def on_shared(self, x: Tensor) -> Tensor:
        """Map inputs (m, ...) to every trial's predictions (trials, m, ...)."""
        return self(x.expand(len(self), *x.shape))

    def for_loss(self, loss: object) -> "Predictors":
        """The same fits, giving the kind of output that this loss takes, if they have several."""
        return self

    def affine(self) -> tuple[Tensor, Tensor] | None:
        """Weights (trials, dim) and biases (trials,), if each predictor is known to be x · weight + bias."""
        return None


class Separate(Predictors, Generic[M]):
    """Predictors that are called one after another, in eval mode."""

    def __init__(self, models: Sequence[M]) -> None:
        self.models = list(models)

    def __len__(self) -> int:
        return len(self.models)

    def __getitem__(self, trial: int) -> M:
        return self.models[trial]

    def __call__(self, x: Tensor) -> Tensor:
        outputs = []  # each model gets a copy, which it may change in place
        for model, rows in zip(self.models, x, strict=True):
            with evaluating(model):
                outputs.append(Feed(model).predict(rows.clone()).to(x.device))
        return torch.stack(outputs)

    def affine(self) -> tuple[Tensor, Tensor] | None:
        layers = [model for model in self.models if is_scalar_linear(model)]
        if len(layers) < len(self.models):
            return None
        return linear_coefficients([dict(layer.named_parameters()) for layer in layers])  # type: ignore[attr-defined]


def is_scalar_linear(model: Model) -> bool:
    """Whether a model is exactly an ``nn.Linear`` with one output."""
    if type(model) is not nn.Linear:
        return False
    return model.out_features == 1 and not (
        model._forward_hooks or model._forward_pre_hooks or "forward" in vars(model)
    )


def linear_coefficients(states: Sequence[dict[str, Tensor]]) -> tuple[Tensor, Tensor]:
    """Join the parameters of scalar linear layers, stacked or not, into weights and biases."""
    weight = torch.cat([state["weight"].detach().flatten(0, -2) for state in states])
    if "bias" not in states[0]:
        return weight, weight.new_zeros(len(weight))
    return weight, torch.cat([state["bias"].detach().flatten() for state in states])


class Feed:
    """Hands data to a model on its device and in its dtype. A plain callable gets the data as it is."""

    def __init__(self, model: Model) -> None:
        if not callable(model) or isinstance(model, type):
            raise TypeError(f"model must be an nn.Module or a callable from inputs to predictions, got {model!r}")
        uncompiled = getattr(model, "_orig_mod", model)
        if isinstance(uncompiled, nn.parallel.DistributedDataParallel):  # its forward is a collective call
            model = uncompiled.module
        self.model, self.module = model, (module := _owner(model))
        tensors = [] if module is None else itertools.chain(module.parameters(), module.buffers())
        first = next((tensor for tensor in tensors if tensor.is_floating_point()), None)
        self.device: torch.device | None = None if first is None else first.device
        self.dtype: torch.dtype | None = None if first is None else first.dtype
        layers = [] if module is None else list(module.modules())
        self.takes_indices = any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in layers)
        leaf = next((layer for layer in layers if not layer._modules), None)
        self.takes_column = isinstance(leaf, nn.Linear) and leaf.in_features == 1

    def cast(self, x: Tensor, device: torch.device | None = None) -> Tensor:
        keeps_dtype = self.takes_indices and not x.is_floating_point()
        return x.to(device=device or self.device, dtype=torch.int64 if keeps_dtype else self.dtype)

    def predict(self, x: Tensor, stand_in: Model | None = None) -> Tensor:
        x, model = self.cast(x), self.model if stand_in is None else stand_in
        output = as_tensor(model(x[:, None] if self.takes_column and x.ndim == 1 else x), "the model's output")
        if output.ndim == 0 and len(x) == 1:  # a model that ends in squeeze()
            output = output[None]
        if output.shape[:1] != x.shape[:1]:
            raise ValueError(
                f"the model must give a row for each example, got shape {tuple(output.shape)} "
                f"for inputs of shape {tuple(x.shape)}"
            )
        return output


def _owner(model: Model) -> nn.Module | None:
    """The module behind a model or one of its methods."""
    owner = getattr(model, "__self__", model)
    return owner if isinstance(owner, nn.Module) else None


@contextmanager
def evaluating(model: Model) -> Iterator[None]:
    """Put a model in eval mode, and afterwards give each submodule the mode that it had.

    A plain callable may hide modules, as ``lambda x: net(x).sigmoid()`` does. Those are caught as they are called.
    """
    with ExitStack() as restore:

        def switch(module: nn.Module) -> None:
            restore.callback(_restore_modes, [(part, part.training) for part in module.modules()])
            module.eval()

        def switch_on_call(module: nn.Module, args: object) -> None:
            if module.training and threading.get_ident() == thread:
                switch(module)

        thread, owner = threading.get_ident(), _owner(model)
        if owner is None:
            restore.enter_context(nn.modules.module.register_module_forward_pre_hook(switch_on_call))
        else:
            switch(owner)
        yield


@contextmanager
def fitting(device: torch.device) -> Iterator[None]:
    """Gradients on and autocast off, whatever the caller is in."""
    with torch.inference_mode(False), torch.enable_grad(), without_autocast(device):
        yield


def without_autocast(device: torch.device) -> torch.autocast:
    """Any autocast block stops those inside it from clearing their cache of cast weights, so that goes off too."""
    return torch.autocast(device.type, enabled=False, cache_enabled=False)


def copy_of(model: nn.Module, shared: Mapping[int, Tensor] | None = None) -> nn.Module:
    """A deep copy, but for the tensors in ``shared``, by their ids."""
    # Weight-norm hooks leave computed tensors behind, which refuse to be copied and are computed again anyway.
    values = [value for module in model.modules() for value in vars(module).values()]
    computed = {id(value): value.detach() for value in values if isinstance(value, Tensor) and not value.is_leaf}
    return copy.deepcopy(model, {**(shared or {}), **computed})


def for_training(model: nn.Module) -> nn.Module:
    """Switch a model in eval mode to training. One in training mode keeps any parts that it has frozen in eval mode."""
    return model if model.training else model.train()


def _restore_modes(modes: Sequence[tuple[nn.Module, bool]]) -> None:
    for module, training in modes:  # parents come first
        if module.training != training:
            module.train(training)
