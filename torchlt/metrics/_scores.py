"""Reading a classifier's scores."""

import torch
from torch import Tensor

from torchlt._core.inputs import drop_column

_SUM_LEEWAY = 0.02  # half precision rounds a row's sum by about this
_CHECKED_ROWS = 1024


def are_probabilities(scores: Tensor) -> bool:
    """Whether rows of class scores are probabilities, and not logits."""
    rows = scores[:: max(1, len(scores) // _CHECKED_ROWS)].double()
    return bool((rows >= 0).all() and ((rows.sum(1) - 1).abs() <= _SUM_LEEWAY).all())


def lone_scores(scores: Tensor) -> Tensor:
    """The score (n,) that a threshold applies to: a lone one, or the second of two probabilities."""
    scores = drop_column(scores)
    if scores.ndim == 1:
        return scores
    if scores.shape[1:] != (2,) or not (are_probabilities(scores) or scores.isnan().any()):
        raise ValueError(
            f"a threshold needs one score for each example, or two probabilities, got other scores of shape "
            f"{tuple(scores.shape)}; give the one that it is for, such as logits[:, 1] - logits[:, 0]"
        )
    return scores[:, 1]


def against_the_rest(scores: Tensor) -> Tensor:
    """From class scores (n, classes), values that order the examples as each class's probability does."""
    if are_probabilities(scores):
        return scores
    scores = scores.double()
    if scores.shape[1] == 2:
        return scores - scores.flip(1)
    # Near 1 probabilities round to ties, which the odds against the others do not.
    top, best = scores.max(1, keepdim=True)
    weights = (scores - top).exp()
    others = weights.sum(1, keepdim=True) - weights
    of_best = top - scores.scatter(1, best, -torch.inf).logsumexp(1, keepdim=True)
    return (scores - top - others.log()).scatter(1, best, of_best)
