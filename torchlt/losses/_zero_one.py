"""The error rate."""

import math

import torch
from torch import Tensor

from torchlt._elementwise import can_check, check_reduction, loss_shape, reduce


class ZeroOneLoss(torch.nn.Module):
    """1 for a wrong decision, 0 for a right one, and NaN for a NaN score.

    The prediction is one of:

    - a score for each target, positive where ``score > threshold``: 0.0 for logits, 0.5 for probabilities;
    - class scores of shape (n, classes, ...) for targets (n, ...), where the first of the greatest wins;
    - integer or boolean labels.

    Labels are class numbers from 0, booleans, or ±1.

    >>> ZeroOneLoss(threshold=0.0)(torch.tensor([2.0, -1.0, 0.5, -3.0]), torch.tensor([1, -1, -1, -1]))
    tensor(0.2500)
    """

    def __init__(self, threshold: float | None = None, *, reduction: str = "mean") -> None:
        super().__init__()
        if threshold is not None and math.isnan(threshold):
            raise ValueError("threshold must be a number or None, got nan")
        self.threshold = None if threshold is None else float(threshold)
        self.reduction = check_reduction(reduction)

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        decision, unknown, classes = self.decide(prediction, target)
        label, invalid = _class_numbers(target, classes, "target")
        dtype = torch.float64 if prediction.dtype == torch.float64 else torch.float32
        return reduce((decision != label).to(dtype).masked_fill(unknown | invalid, torch.nan), self.reduction)

    def decide(self, prediction: Tensor, target: Tensor) -> tuple[Tensor, Tensor, float]:
        """The predicted classes, in the target's shape, where they are unknown, and how many classes there can be."""
        if not _holds_class_scores(prediction, target):
            loss_shape(prediction, target)
            return self._decide(prediction.detach())
        if self.threshold is not None:
            raise ValueError(
                f"a threshold needs one score for each target, got shapes {tuple(prediction.shape)} and "
                f"{tuple(target.shape)}; leave it out for class scores"
            )
        best, decision = prediction.detach().max(1)
        return decision, best.isnan(), prediction.shape[1]

    def check_target(self, target: Tensor) -> None:
        _class_numbers(target, math.inf if self.threshold is None else 2, "target", may_wait=True)

    def _decide(self, prediction: Tensor) -> tuple[Tensor, Tensor, float]:
        if prediction.dtype == torch.bool:
            return prediction, torch.zeros_like(prediction), 2
        if self.threshold is not None:
            # In half precision the comparison would round the threshold.
            scores = prediction.float() if prediction.element_size() < 4 else prediction
            return scores > self.threshold, prediction.isnan(), 2
        if prediction.is_floating_point():
            raise ValueError(
                "a lone float score needs a threshold: ZeroOneLoss(threshold=0.0) for logits, 0.5 for "
                "probabilities. Pass predicted labels as integers or booleans, and one-hot targets as target.argmax(1)"
            )
        return *_class_numbers(prediction, math.inf, "prediction"), math.inf

    def extra_repr(self) -> str:
        return f"threshold={self.threshold}"


def _holds_class_scores(prediction: Tensor, target: Tensor) -> bool:
    if not isinstance(prediction, Tensor) or not isinstance(target, Tensor) or prediction.ndim < 2:
        return False
    return prediction.shape[1] > 1 and prediction.shape[:1] + prediction.shape[2:] == target.shape


def _class_numbers(labels: Tensor, classes: float, name: str, *, may_wait: bool = False) -> tuple[Tensor, Tensor]:
    """Labels with −1 read as 0, and where they are invalid, which is an error if it can be checked."""
    if labels.dtype == torch.bool:
        return labels, torch.zeros_like(labels)
    labels = labels.detach() if labels.is_floating_point() else labels.long()
    invalid = labels < 0
    if classes == 2 or classes == math.inf:
        invalid = invalid & (labels.abs() != 1).any()
    if classes < math.inf:
        invalid = invalid | (labels >= classes)
    if labels.is_floating_point():
        invalid = invalid | (labels.frac() != 0)
    if (may_wait or can_check([labels])) and invalid.any():
        numbers = "from 0" if classes == math.inf else f"0 to {classes - 1:.0f}"
        raise ValueError(
            f"{name} must hold class numbers {numbers} or, for two classes, booleans or only ±1; "
            f"got the values {labels.unique()[:8].tolist()}"
        )
    return labels.clamp(min=0), invalid
