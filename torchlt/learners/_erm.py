"""Empirical risk minimisation over a hypothesis class."""

import torch
from torch import Tensor

from torchlt._core.inputs import as_labels
from torchlt._core.memory import working_bytes
from torchlt._evaluation.predictors import Predictors
from torchlt._geometry.bits import lexicographic_order
from torchlt.hypotheses import HypothesisClass
from torchlt.learners._base import Learner
from torchlt.shattering.internal import check_exact_class, read


class ERM(Learner):
    """Finds a member of the class with the fewest errors on the sample, exactly. Labels are 0 and 1, ±1 or booleans.

    Of the thresholds, intervals and boxes that label the sample alike it takes the smallest. Its predictions are
    booleans, and in the result of `fit`, ``[i]`` is trial i's hypothesis.

    >>> from torchlt.hypotheses import Intervals
    >>> x, y = torch.arange(7.0).view(1, 7, 1), [[0, 1, 1, 0, 1, 1, 0]]
    >>> ERM(Intervals()).fit(x, y)[0]
    IntervalUnion(intervals=((1.0, 5.0),))
    """

    needs_whole_blocks = False

    def __init__(self, hypothesis_class: HypothesisClass) -> None:
        self.hypothesis_class = check_exact_class(hypothesis_class)

    def trial_bytes(self, x: Tensor, y: Tensor, size: int) -> int:
        return 128 * size * x[0].numel() + search_bytes(self.hypothesis_class, size, x.device)

    def fit_block(self, x: Tensor, y: Tensor, seed: int) -> Predictors:
        cls = self.hypothesis_class
        points, labels = read(cls, x)[0], as_labels(y, "y")
        if labels.shape[2:] not in ((), (1,)) or x.ndim != 3:
            raise ValueError(
                f"ERM needs x of shape (trials, n, dim) and a label for each point, got {tuple(x.shape)} "
                f"and {tuple(y.shape)}"
            )
        labels = labels.reshape(x.shape[:2])
        if not (cls.order_only and points.dim == 1):  # or the order of the rows could break ties between members
            order = lexicographic_order(torch.cat([points.keys().permute(2, 0, 1), labels[None]]))
            rows = (torch.arange(len(order), device=order.device)[:, None], order)
            points, labels = points[rows], labels[rows]
        return cls.members(points, cls.heaviest(points, (2 * labels.double() - 1)[:, None])[:, 0])


def search_bytes(cls: HypothesisClass, n: int, device: torch.device) -> int:
    """A share of a block in proportion to the work of finding the best member, which itself runs in chunks."""
    if cls.order_only:
        return 0
    dimension = int(min(cls.vc_bound().value, 3)) - 1 if cls.dim != 1 else 1
    return int(min(working_bytes(device), 2**14 + 16 * n ** max(1, dimension)))
