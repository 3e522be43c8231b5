"""The problem interface, with true risk by Monte Carlo."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torchlt._core.memory import chunk_length
from torchlt._core.results import Estimate, RunningMean
from torchlt._evaluation.predictors import Predictors
from torchlt._evaluation.scorer import Scorer

_MOST_ROWS = 2**14  # for one call of a model whose memory is unknown


class Sample(NamedTuple):
    """Inputs (trials, n, dim) and targets (trials, n, ...); from a data set, also the rows that were drawn."""

    x: Tensor
    y: Tensor
    rows: Tensor | None = None


class Risks(NamedTuple):
    """Each predictor's true risk (trials,), and the variance () of the error that common test draws add to all."""

    estimate: Estimate
    shared_variance: Tensor

    @classmethod
    def exact(cls, values: Tensor, n: int = 0) -> "Risks":
        return cls(Estimate(values, torch.zeros_like(values), n), values.new_zeros(()))


class Truth(NamedTuple):
    """The law of y at some inputs: its mean and variance and, for labels, their probabilities (..., classes)."""

    mean: Tensor
    variance: Tensor
    chances: Tensor | None = None

    @classmethod
    def of_chance(cls, chance: Tensor) -> "Truth":
        return cls(chance, chance * (1 - chance), torch.stack([1 - chance, chance], -1))


class Problem(ABC):
    """A distribution of examples. Write `draw`; true risk then comes by Monte Carlo unless `risks` knows better."""

    conditional = False
    """Whether all trials use one data set, so that standard errors hold it fixed."""

    @abstractmethod
    def draw(self, trials: int, size: int, device: torch.device) -> Sample:
        """Draw a sample for each trial from torch's global generators, which experiments seed."""

    def check_size(self, size: int) -> None:  # noqa: B027
        """Raise ``ValueError`` if samples of this size cannot be drawn."""

    def truth(self, x: Tensor) -> Truth | None:
        """The law of y at inputs (m, dim), if it is known. It lets `bias_variance` keep noise apart from bias."""
        return None

    def risks(
        self, predictors: Predictors, scorer: Scorer, draws: int, device: torch.device, trained_on: Sample | None
    ) -> Risks:
        """The predictors' true risks, from ``draws`` fresh examples that all of them see."""
        each, common = RunningMean(), RunningMean()
        length = min(_MOST_ROWS, chunk_length(self.draw(1, 1, device).x.nbytes, device))
        for first in range(0, draws, length):
            x, y, _ = self.draw(1, min(length, draws - first), device)
            for _, values, masses in losses_in_chunks(predictors, scorer, x[0], y[0]):
                each.add(values, masses)
                # Diverged trials are left out of the shared error, which is reported for the others.
                sound = values.nan_to_num(0.0, 0.0, 0.0)
                sound = sound if predictors.diverged is None else sound * ~predictors.diverged[:, None]
                common.add(sound.mean(0), None if masses is None else masses[0])
        return Risks(each.estimate(), common.estimate().stderr.square())


def losses_in_chunks(
    predictors: Predictors, scorer: Scorer, x: Tensor, y: Tensor, *, shared: bool = True
) -> Iterator[tuple[slice, Tensor, Tensor | None]]:
    """Yield a range of examples, with every predictor's losses and masses on them: (trials, examples).

    Data that is not ``shared`` has a leading dimension of trials.
    """
    scorer.check_target(y)
    y = y.expand(len(predictors), *y.shape) if shared else y
    per_example = len(predictors) * (predictors.example_bytes + 64) + x.nbytes // y.shape[1]
    length = min(_MOST_ROWS, chunk_length(per_example, x.device))
    for first in range(0, y.shape[1], length):
        rows = slice(first, first + length)
        predictions = predictors.on_shared(x[rows].clone()) if shared else predictors(x[:, rows].clone())
        yield rows, *scorer.per_trial(predictions, y[:, rows])
