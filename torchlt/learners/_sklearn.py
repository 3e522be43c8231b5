"""Any scikit-learn estimator as a learner."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchlt import likelihoods, losses
from torchlt._core.inputs import as_integer, as_tensor
from torchlt._core.memory import working_bytes
from torchlt._core.random import derive_seed, preserved_state, reseed
from torchlt._evaluation.predictors import Predictors
from torchlt.learners._base import Learner

_METHODS = ("predict", "predict_proba", "predict_log_proba", "decision_function")
_BLOCK_LENGTH = 50
_CPU = torch.device("cpu")


class Sklearn(Learner):
    """Fits a clone of ``estimator`` for each trial, through joblib with ``n_jobs`` workers.

    A ``random_state`` left at ``None`` is seeded for each trial. A classifier gives what the experiment's loss takes:
    labels, probabilities, logits or class scores. ``method`` names one of its methods to use instead, and ``classes``
    counts the classes if samples may lack the last. In the result of `fit`, ``[i]`` is trial i's estimator.

    >>> from sklearn.linear_model import LinearRegression
    >>> Sklearn(LinearRegression()).fit([[[0.0], [1.0]]], [[1.0, 3.0]])[0].coef_.round(6)
    array([2.])
    """

    def __init__(
        self, estimator: Any, *, method: str | None = None, classes: int | None = None, n_jobs: int | None = None
    ) -> None:
        from sklearn.base import clone, is_classifier

        if isinstance(estimator, type) or not all(hasattr(estimator, name) for name in ("fit", "get_params")):
            raise TypeError(f"estimator must be a scikit-learn estimator, such as Ridge(), got {estimator!r}")
        if method is not None and method not in _METHODS:
            raise ValueError(f"method must be one of {', '.join(map(repr, _METHODS))}; got {method!r}")
        self.estimator, self.method, self.n_jobs = clone(estimator), method, n_jobs
        self.classes = None if classes is None else as_integer(classes, "classes", 2)
        self._classifies = is_classifier(estimator)
        settings = self.estimator.get_params().items()
        self._unseeded = [name for name, value in settings if name.endswith("random_state") and value is None]
        self._splitters = [
            name
            for name, value in settings
            if not hasattr(value, "get_params") and getattr(value, "random_state", 0) is None
        ]

    @property
    def needs_whole_blocks(self) -> bool:  # type: ignore[override]
        return self._classifies and self.classes is None  # to count the classes

    def trial_bytes(self, x: Tensor, y: Tensor, size: int) -> int:
        return max(working_bytes(x.device) // (2 * _BLOCK_LENGTH - 1), 8 * size * x[0].numel())

    def fit_block(self, x: Tensor, y: Tensor, seed: int) -> Predictors:
        return self.fit_first(x, y, seed, len(x))

    def fit_first(self, x: Tensor, y: Tensor, seed: int, count: int) -> Predictors:
        from joblib import Parallel, delayed

        if self._classifies and y.is_floating_point() and (y.frac() != 0).any():
            raise ValueError("a classifier needs whole class numbers, got fractional targets")
        y = y[..., 0] if y.shape[2:] == (1,) else y
        inputs, targets = _rows(x[:count]), (y.long() if self._classifies else y.double()).detach().cpu().numpy()
        jobs = (delayed(self._fit_one)(inputs[trial], targets[trial], seed, trial) for trial in range(count))
        classes = (self.classes or max(2, int(y.max()) + 1)) if self._classifies else None
        with preserved_state(_CPU):
            return _Fitted(Parallel(self.n_jobs)(jobs), self.method, classes)

    def _fit_one(self, x: np.ndarray, y: np.ndarray, seed: int, trial: int) -> Any:
        from sklearn.base import clone
        from sklearn.dummy import DummyClassifier

        if self._classifies and (y == y.flat[0]).all():  # most classifiers refuse a sample of one class
            return DummyClassifier().fit(x, y)
        seed = derive_seed(0, "sklearn", index=seed + trial)
        model = clone(self.estimator).set_params(**{name: derive_seed(seed, name) for name in self._unseeded})
        for name in self._splitters:
            model.get_params()[name].random_state = derive_seed(seed, name)
        reseed(seed, _CPU)
        model.fit(x, y.copy())
        return model


def _rows(x: Tensor) -> np.ndarray:
    """Inputs (trials, n, ...) as a new float64 array (trials, n, features)."""
    return x.detach().flatten(2).to("cpu", torch.float64, copy=True).numpy()


class _Fitted(Predictors):
    def __init__(self, estimators: list[Any], method: str | None, classes: int | None) -> None:
        self.estimators, self.method, self.classes = estimators, method, classes
        self.lone, self.example_bytes = False, 16 * (classes or 1)

    def __len__(self) -> int:
        return len(self.estimators)

    def __getitem__(self, trial: int) -> Any:
        return self.estimators[trial]

    def for_loss(self, loss: object) -> Predictors:
        adapted = copy.copy(self)
        if self.classes is not None:
            adapted.method, adapted.lone = (
                (self.method or _output(loss)),
                self.classes == 2 and not _takes_classes(loss),
            )
        return adapted

    def __call__(self, x: Tensor) -> Tensor:
        outputs = [self._predict(model, _rows(rows[None])[0]) for model, rows in zip(self.estimators, x, strict=True)]
        return torch.stack(outputs).to(x.device)

    def _predict(self, model: Any, x: np.ndarray) -> Tensor:
        if self.method in (None, "predict") or self.classes is None:
            return as_tensor(getattr(model, self.method or "predict")(x), "the estimator's output")
        output = _OUTPUTS[self.method](model, x)
        # Each class gets its own column, whichever of them the sample held.
        table = output.new_full((len(x), self.classes), 0.0 if self.method == "predict_proba" else -torch.inf)
        table[:, torch.from_numpy(model.classes_).clamp(min=0)] = output
        if not self.lone:
            return table
        return table[:, 1] if self.method == "predict_proba" else table[:, 1] - table[:, 0]


def _chances(model: Any, x: np.ndarray) -> Tensor:
    if not hasattr(model, "predict_proba"):
        raise ValueError(
            f"this needs predict_proba, which this {type(model).__name__} lacks; name an output with method="
        )
    return as_tensor(model.predict_proba(x), "the estimator's output").double()


def _margins(model: Any, x: np.ndarray) -> Tensor:
    if not hasattr(model, "decision_function"):
        return _chances(model, x).log()
    scores = as_tensor(model.decision_function(x), "the estimator's output").double()
    return torch.stack([torch.zeros_like(scores), scores], 1) if scores.ndim == 1 else scores


def _log_chances(model: Any, x: np.ndarray) -> Tensor:
    """Where the probabilities are the margins' softmax, the margins keep the tails that those round away."""
    chances, margins = _chances(model, x), _margins(model, x)
    same = margins.shape == chances.shape and margins.softmax(1).allclose(chances, rtol=1e-9, atol=1e-14)
    return margins.log_softmax(1) if same else chances.log()


_OUTPUTS = {"predict_proba": _chances, "predict_log_proba": _log_chances, "decision_function": _margins}


def _takes_classes(loss: object) -> bool:
    """Whether the loss can take a column for each class."""
    if isinstance(loss, losses.ZeroOneLoss):
        return loss.threshold is None
    by_class = isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss | nn.MultiMarginLoss)
    return by_class or isinstance(getattr(loss, "likelihood", None), likelihoods.Categorical)


def _output(loss: object) -> str:
    """The method of a classifier that gives what this loss takes."""
    if isinstance(loss, losses.ZeroOneLoss):
        if loss.threshold in (None, 0, 0.5):
            return "predict"
        return "predict_proba" if 0 < (loss.threshold or 0) < 1 else "decision_function"
    if isinstance(loss, nn.BCELoss):
        return "predict_proba"
    if isinstance(loss, nn.SoftMarginLoss | nn.MultiMarginLoss):
        return "decision_function"
    link = getattr(getattr(loss, "likelihood", None), "link", None)
    if isinstance(loss, nn.BCEWithLogitsLoss) or link == "logit" or _takes_classes(loss):
        return "predict_log_proba"
    raise ValueError(
        f"it is not clear which of a classifier's outputs {loss!r} takes; name one with Sklearn(..., method=): "
        f"{', '.join(map(repr, _METHODS))}"
    )
