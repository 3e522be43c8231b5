"""The drop-in loss for several classes."""

import torch
from torch import Tensor

from torchlt.likelihoods.internal import softmax_cross_entropy
from torchlt.losses._torch_arguments import chosen_reduction


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The categorical likelihood from scores (n, classes, ...), exact for confident predictions too.

    >>> cross_entropy(torch.tensor([[20.0, 0.0]]), torch.tensor([0]))
    tensor(2.0612e-09)
    """
    reduction = chosen_reduction(size_average, reduce, reduction)
    return softmax_cross_entropy(input, target, weight, ignore_index, reduction, label_smoothing)


class CrossEntropyLoss(torch.nn.CrossEntropyLoss):
    """`cross_entropy` as a module, in place of ``torch.nn.CrossEntropyLoss``."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return softmax_cross_entropy(
            input, target, self.weight, self.ignore_index, self.reduction, self.label_smoothing
        )
