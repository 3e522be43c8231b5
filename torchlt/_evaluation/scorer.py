"""Any loss that a user passes, as a value for each example."""

import copy
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional

from torchlt import losses
from torchlt._core.inputs import as_tensor, drop_column
from torchlt._elementwise import is_eager, working_dtype
from torchlt._evaluation.late_checks import LateChecks
from torchlt.likelihoods.internal import ElementwiseLikelihood

Loss: TypeAlias = Callable[[Tensor, Tensor], Any]
"""One of ours, one of torch's, or a callable (prediction, target) -> a value for each example."""

# torch's versions of these are wrong in the tails, accept labels of ±1, or stop a whole card at one NaN.
_ELEMENTWISE_REPLACEMENTS: dict[type, type] = {
    nn.MSELoss: losses.MSELoss,
    nn.L1Loss: losses.L1Loss,
    nn.PoissonNLLLoss: losses.PoissonNLLLoss,
    nn.BCELoss: losses.BCELoss,
    nn.BCEWithLogitsLoss: losses.BCEWithLogitsLoss,
}
_REPLACEMENTS = _ELEMENTWISE_REPLACEMENTS | {nn.CrossEntropyLoss: losses.CrossEntropyLoss}
_MODULE_OF_FUNCTION: dict[Any, type] = {
    functional.mse_loss: losses.MSELoss,
    losses.mse_loss: losses.MSELoss,
    functional.binary_cross_entropy: losses.BCELoss,
    losses.binary_cross_entropy: losses.BCELoss,
    functional.binary_cross_entropy_with_logits: losses.BCEWithLogitsLoss,
    losses.binary_cross_entropy_with_logits: losses.BCEWithLogitsLoss,
    functional.l1_loss: losses.L1Loss,
    losses.l1_loss: losses.L1Loss,
    functional.poisson_nll_loss: losses.PoissonNLLLoss,
    losses.poisson_nll_loss: losses.PoissonNLLLoss,
    functional.smooth_l1_loss: nn.SmoothL1Loss,
    functional.huber_loss: nn.HuberLoss,
    functional.cross_entropy: losses.CrossEntropyLoss,
    losses.cross_entropy: losses.CrossEntropyLoss,
    functional.nll_loss: nn.NLLLoss,
    functional.kl_div: nn.KLDivLoss,
}
_WEIGHS_CLASSES = (nn.CrossEntropyLoss, nn.NLLLoss)
_TAKES_CLASS_NUMBERS = (*_WEIGHS_CLASSES, nn.MultiMarginLoss)
_TAKES_SIGNS = (nn.SoftMarginLoss, nn.HingeEmbeddingLoss)
_ELEMENTWISE = (
    *_ELEMENTWISE_REPLACEMENTS,
    losses.LpLoss,
    losses.LargeDeviationLoss,
    losses.KLLoss,
    nn.SmoothL1Loss,
    nn.HuberLoss,
    nn.SoftMarginLoss,
    nn.KLDivLoss,
)


class Scorer:
    """Applies a loss to predictions and targets, whatever their dtypes and whether or not they are columns.

    A loop over batches passes ``checks``, to which the scorer leaves all that would wait for a card.
    """

    _checks: LateChecks | None = None

    def __init__(self, loss: Loss, checks: LateChecks | None = None) -> None:
        if isinstance(loss, type) or not callable(loss):
            raise TypeError(f"loss must be a loss module such as MSELoss(), or a callable, got {loss!r}")
        self.loss = _standard_form(loss)
        self._checks = checks
        weighs_outputs = isinstance(self.loss, partial) and self.loss.func in _MODULE_OF_FUNCTION
        self._weights: Tensor | None = self.loss.keywords.get("weight") if weighs_outputs else None  # type: ignore[attr-defined]
        self.sees_batches = not isinstance(self.loss, nn.Module) or any(buffer.ndim > 1 for buffer in self._buffers())
        """Whether the loss may count on the caller's own batches, as weights of a batch's shape do."""
        self._labels = torch.zeros(0, dtype=torch.float64, device="cpu")
        self._variants: dict[tuple[object, ...], Loss] = {}

    def description(self) -> str | None:
        """The loss as text that another process would repeat. A function has none."""
        return repr(self.loss) if isinstance(self.loss, nn.Module) else None

    def check_target(self, target: Tensor) -> None:
        """Refuse targets that the loss cannot take. Under vmap or on a card, the loss itself could only give NaN."""
        if self._checks is not None and _can_be_checked_late(self.loss):
            self._checks.run(self._check_now, target)
        else:
            self._check_now(target)

    def _check_now(self, target: Tensor) -> None:
        if isinstance(self.loss, losses.ZeroOneLoss):  # whether −1 is a class depends on the other batches too
            target = self._labels = torch.cat([self._labels, target.unique().cpu()]).unique()
        if isinstance(self.loss, _TAKES_SIGNS) and (target.double().abs() != 1).any():
            raise ValueError(f"{type(self.loss).__name__} needs labels of ±1; recode 0 and 1 as 2 * target - 1")
        if hasattr(self.loss, "check_target"):
            self.loss.check_target(target)

    def per_example(self, prediction: Tensor, target: Tensor) -> tuple[Tensor, Tensor | None]:
        """Each example's loss and, where examples count unequally, its mass: the risk is Σ losses / Σ masses."""
        prediction, target = self._align(prediction, target)
        unreduced: Any = self._variant("none", prediction)
        values = as_tensor(unreduced(prediction, target), "the loss's output")
        if values.shape == target.shape[:1] and not isinstance(self.loss, _WEIGHS_CLASSES) and self._weights is None:
            return values, None
        trailing = {(), (1,), prediction.shape[1:], target.shape[1:], prediction.shape[1:-1], prediction.shape[2:]}
        if values.shape[:1] != target.shape[:1] or values.shape[1:] not in trailing:
            raise ValueError(
                f"loss must give a value for each example, got shape {tuple(values.shape)} from prediction "
                f"{tuple(prediction.shape)} and target {tuple(target.shape)}; leave out its mean or sum"
            )
        rows = values.reshape(len(values), -1).to(working_dtype(values.dtype))
        if isinstance(self.loss, _WEIGHS_CLASSES) and target.ndim < prediction.ndim:
            counted = target != self.loss.ignore_index
            masses = counted if unreduced.weight is None else unreduced.weight.to(rows)[target * counted] * counted
            return rows.sum(1), masses.reshape(len(rows), -1).sum(1)
        if self._weights is not None:
            return rows.sum(1), self._weights.expand_as(values).reshape(len(rows), -1).sum(1)
        if isinstance(self.loss, nn.KLDivLoss):  # the divergence is the sum of these terms
            return rows.sum(1), None
        return (rows[:, 0] if rows.shape[1] == 1 else rows.mean(1)), None

    def per_trial(self, predictions: Tensor, targets: Tensor) -> tuple[Tensor, Tensor | None]:
        """`per_example` with a leading dimension of trials."""
        values, masses = self.per_example(predictions.flatten(0, 1), targets.flatten(0, 1))
        return values.view(targets.shape[:2]), None if masses is None else masses.view(targets.shape[:2])

    def objective(self, prediction: Tensor, target: Tensor) -> Tensor:
        """What a training loop would minimise: the loss under its own reduction, or else its mean."""
        prediction, target = self._align(prediction, target)
        value: Tensor = self._variant(None, prediction)(prediction, target)
        return value.mean() if value.ndim else value

    def loss_for(self, prediction: Tensor, target: Tensor) -> Loss:
        """The very object that `objective` calls, which holds any state that the loss keeps."""
        return self._variant(None, self._align(prediction, target)[0])

    def _buffers(self) -> list[Tensor]:
        return list(self.loss.buffers()) if isinstance(self.loss, nn.Module) else []

    def _align(self, prediction: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        target = target.to(prediction.device)
        if isinstance(self.loss, _ELEMENTWISE) and prediction.shape == (*target.shape, 1) and target.ndim == 1:
            target = target[:, None]  # the loss's weights may have the output's shape
        elif prediction.shape != target.shape:
            prediction, target = drop_column(prediction), drop_column(target)
        if isinstance(self.loss, losses.ZeroOneLoss):
            return prediction, target
        elementwise = isinstance(self.loss, _ELEMENTWISE) or _has_elementwise_likelihood(self.loss)
        if isinstance(self.loss, losses.LpLoss | losses.LargeDeviationLoss) and self.loss.dim in (0, -prediction.ndim):
            raise ValueError(
                f"dim={self.loss.dim} of predictions {tuple(prediction.shape)} runs over examples, not a vector"
            )
        if elementwise and prediction.shape != target.shape:
            raise ValueError(
                f"{type(self.loss).__name__} needs a target for each output, got predictions of shape "
                f"{tuple(prediction.shape)} and targets of shape {tuple(target.shape)}"
            )
        if prediction.is_floating_point():
            prediction = prediction.to(working_dtype(prediction.dtype))
        elif elementwise:
            prediction = prediction.double()
        if isinstance(self.loss, nn.CrossEntropyLoss) and target.shape == prediction.shape:  # one-hot rows
            return prediction, target.to(prediction.dtype)
        if isinstance(self.loss, _TAKES_CLASS_NUMBERS) and target.ndim < prediction.ndim:
            return prediction, self._class_numbers(target)
        if prediction.is_floating_point() and (elementwise or target.is_floating_point()):
            return prediction, target.to(prediction.dtype)
        # Narrow integers would wrap around in a callable's arithmetic.
        return prediction, target if target.is_floating_point() or target.dtype == torch.bool else target.long()

    def _class_numbers(self, target: Tensor) -> Tensor:
        if not (target.is_floating_point() and is_eager([target], duals=True)):
            return target.long()
        fractional = target.frac() != 0
        if self._checks is None:
            self._refuse_fractions(fractional)
            return target.long()
        self._checks.run(self._refuse_fractions, fractional)
        return target.masked_fill(fractional, 0).long()  # as an index, NaN would stop a card before the check

    def _refuse_fractions(self, fractional: Tensor) -> None:
        if fractional.any():
            raise ValueError(f"{type(self.loss).__name__} needs whole class numbers, got a fractional target")

    def _variant(self, reduction: str | None, like: Tensor) -> Loss:
        """The loss with this reduction, if it takes one, and with its buffers beside the prediction."""
        key = (reduction, like.device, like.dtype)
        if key not in self._variants:
            loss = self.loss
            if isinstance(loss, nn.Module):
                loss = _placed(loss, like)
                if reduction and hasattr(loss, "reduction"):
                    vars(loss)["reduction"] = reduction
            elif reduction and inspect.isfunction(getattr(loss, "func", loss)):
                takes_reduction = "reduction" in inspect.signature(loss).parameters
                loss = partial(loss, reduction=reduction) if takes_reduction else loss  # type: ignore[call-arg]
            self._variants[key] = loss
        return self._variants[key]


def _can_be_checked_late(loss: Loss) -> bool:
    """Our losses run safely on bad targets, and check each by itself. A user's check may guard an index, or a shape."""
    checker = loss.likelihood if type(loss) is losses.NegativeLogLikelihood else loss
    is_ours = type(checker).__module__.startswith("torchlt.")
    return type(loss) in _TAKES_SIGNS or (is_ours and hasattr(checker, "check_target"))


def _has_elementwise_likelihood(loss: Loss) -> bool:
    return (
        isinstance(loss, losses.NegativeLogLikelihood)
        and isinstance(loss.likelihood, ElementwiseLikelihood)
        and not loss.likelihood.takes_vectors
    )


def _standard_form(loss: Loss) -> Loss:
    """Known functions as modules, and torch's modules as ours where we have them."""
    function, keywords = (loss.func, loss.keywords) if isinstance(loss, partial) and not loss.args else (loss, {})
    if inspect.isfunction(function) and function in _MODULE_OF_FUNCTION:
        module = _MODULE_OF_FUNCTION[function]
        if keywords.keys() <= inspect.signature(module).parameters.keys():
            loss = module(**keywords)
    if ours := _REPLACEMENTS.get(type(loss)):
        loss = copy.copy(loss)
        loss.__class__ = ours
    return loss


def _placed(module: nn.Module, like: Tensor) -> nn.Module:
    """A shallow copy whose buffers have this tensor's device and dtype. It shares the parameters."""
    placed = copy.copy(module)
    dtype = like.dtype if like.is_floating_point() else None
    placed._buffers = {
        name: buffer if buffer is None else buffer.to(like.device, dtype if buffer.is_floating_point() else None)
        for name, buffer in module._buffers.items()
    }
    placed._modules = {
        name: child if child is None else _placed(child, like) for name, child in module._modules.items()
    }
    return placed
