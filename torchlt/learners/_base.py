"""The learner interface."""

from abc import ABC, abstractmethod

from torch import Tensor

from torchlt._core.inputs import TensorLike, as_integer, as_tensor, require_finite
from torchlt._core.random import derive_seed, seeded
from torchlt._evaluation.predictors import Predictors


class Learner(ABC):
    """Fits many samples of one size. Write `fit_block`, and `trial_bytes` if trials can share a call."""

    needs_whole_blocks = True
    """Whether a trial's fit may depend on the block that it is in, as through random numbers drawn for all at once.
    If not, an experiment's last block holds only the trials that count, and takes less time."""
    takes_gaps = False
    """Whether `fit` lets inputs that are not finite through."""

    @abstractmethod
    def fit_block(self, x: Tensor, y: Tensor, seed: int) -> Predictors:
        """`fit` on checked tensors, with the global generators seeded."""

    def fit_first(self, x: Tensor, y: Tensor, seed: int, count: int) -> Predictors:
        """`fit_block`, where only the first ``count`` trials will be kept, so that the rest may be left out."""
        return self.fit_block(x, y, seed)

    def trial_bytes(self, x: Tensor, y: Tensor, size: int) -> int | None:
        """The memory to fit one sample of ``size`` rows like these few, or ``None`` to get one trial at a time."""
        return None

    def fit(self, x: TensorLike, y: TensorLike, *, seed: int = 0) -> Predictors:
        """Fit inputs (trials, n, ...) to targets (trials, n, ...). For one sample, pass ``x[None], y[None]``."""
        inputs, targets = as_tensor(x, "x"), as_tensor(y, "y")
        if inputs.ndim < 3 or inputs.shape[:2] != targets.shape[:2] or inputs.numel() == 0:
            raise ValueError(
                "fit needs x of shape (trials, n, dim) and y of shape (trials, n, ...), none of them empty, "
                f"got {tuple(inputs.shape)} and {tuple(targets.shape)}"
            )
        if not self.takes_gaps:
            require_finite(inputs, "x")
        require_finite(targets, "y")
        seed = derive_seed(as_integer(seed, "seed", 0), "fit")
        with seeded(seed, inputs.device):
            return self.fit_block(inputs, targets.to(inputs.device), seed)
