"""The user's own training code as a learner."""

from collections.abc import Callable

from torch import Tensor

from torchlt._evaluation.predictors import Model, Predictors, Separate, fitting
from torchlt.learners._base import Learner


class Function(Learner):
    """Calls ``fit(x, y) -> predictor`` on one trial at a time, with torch's, NumPy's and Python's generators seeded.

    >>> import torch
    >>> mean = Function(lambda x, y: lambda new: y.mean().expand(len(new)))
    >>> mean.fit([[[0.0], [1.0]]], [[2.0, 4.0]]).on_shared(torch.zeros(1, 1))
    tensor([[3.]], dtype=torch.float64)
    """

    def __init__(self, fit: Callable[[Tensor, Tensor], Model]) -> None:
        if not callable(fit):
            raise TypeError(f"fit must be a function (x, y) -> predictor, got {fit!r}")
        self.fit_one = fit

    def fit_block(self, x: Tensor, y: Tensor, seed: int) -> Predictors:
        with fitting(x.device):
            # Copies, since training code may well standardise its data in place.
            models = [self.fit_one(inputs.clone(), targets.clone()) for inputs, targets in zip(x, y, strict=True)]
        for model in models:
            if not callable(model):
                raise TypeError(f"fit must return a callable predictor, got {type(model).__name__}")
        return Separate(models)
