"""Labels that are text, or that a model numbers in its own way, as class numbers."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


class Labels:
    """Codes one stream's predictions and targets alike.

    Scores are matched to labels by the model's own list: scikit-learn's ``classes_``, or transformers' ``label2id``.
    """

    def __init__(self, model: Any) -> None:
        self.own = _own_numbers(getattr(model, "__self__", model))
        self._met: dict[Any, int] = dict(self.own or {})

    def coded(self, prediction: Tensor | list[str], target: Tensor | list[str]) -> tuple[Tensor, Tensor]:
        if isinstance(prediction, list) and isinstance(target, list):
            return self._growing(prediction), self._growing(target)
        if isinstance(prediction, list):
            assert isinstance(target, Tensor)
            return self._by_own_list(prediction, "the model's output"), target
        if isinstance(target, list):
            return prediction, self._by_own_list(target, "y")
        if self._has_renumbered_columns(prediction, target):
            return prediction, self._by_own_list(target.tolist(), "y")
        return prediction, target

    def _has_renumbered_columns(self, prediction: Tensor, target: Tensor) -> bool:
        """As in the ``predict_proba`` of a classifier whose classes are 1, 2 and 3."""
        if self.own is None or target.ndim != 1 or prediction.shape[1:] != (len(self.own),):
            return False
        return all(not isinstance(label, str) for label in self.own) and list(self.own) != list(range(len(self.own)))

    def _growing(self, labels: list[str]) -> Tensor:
        return torch.tensor([self._met.setdefault(label, len(self._met)) for label in labels], device="cpu")

    def _by_own_list(self, labels: list[Any], name: str) -> Tensor:
        if self.own is None:
            raise TypeError(
                f"{name} must hold real numbers like the other side, got text such as {labels[0]!r}, and the model "
                "does not list its classes; give both as text, or both as class numbers"
            )
        if unknown := set(labels) - self.own.keys():
            raise ValueError(f"{name} has the label {unknown.pop()!r}, and the model's classes are {list(self.own)}")
        return torch.tensor([self.own[label] for label in labels], device="cpu")


def _own_numbers(owner: Any) -> dict[Any, int] | None:
    classes = getattr(owner, "classes_", None)
    if isinstance(classes, np.ndarray) and classes.ndim == 1:
        return {label: number for number, label in enumerate(classes.tolist())}
    config = getattr(owner, "config", None) or getattr(getattr(owner, "model", None), "config", None)
    names = getattr(config, "id2label", None)
    return {label: int(number) for number, label in names.items()} if isinstance(names, dict) else None
