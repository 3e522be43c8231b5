"""Problems made of a data set."""

from abc import abstractmethod

import torch
from torch import Tensor

from torchlt._core.inputs import TensorLike, as_examples, drop_column, require_finite
from torchlt._core.memory import chunk_length
from torchlt._core.results import Estimate, RunningMean
from torchlt._data.hashes import content_order
from torchlt._evaluation.predictors import Predictors
from torchlt._evaluation.scorer import Scorer
from torchlt.problems._base import Problem, Risks, Sample, losses_in_chunks


class _DataSet(Problem):
    """Keeps its own copy of the rows, sorted by content so that their order in the input changes nothing."""

    def __init__(self, x: TensorLike, y: TensorLike) -> None:
        inputs, targets = (tensor.detach() for tensor in as_examples(x, y))
        if inputs.numel() == 0 or targets.numel() == 0:
            raise ValueError(f"x and y must not be empty, got shapes {tuple(inputs.shape)} and {tuple(targets.shape)}")
        require_finite(inputs, "x")
        require_finite(targets, "y")
        inputs, targets = inputs[:, None] if inputs.ndim == 1 else inputs, drop_column(targets).to(inputs.device)
        order = content_order(inputs, targets).to(inputs.device)
        self.x, self.y = inputs[order].contiguous(), targets[order].contiguous()
        self._placed = (self.x, self.y)

    def on(self, device: torch.device) -> tuple[Tensor, Tensor]:
        if self._placed[0].device != device:
            self._placed = (self.x.to(device), self.y.to(device))
        return self._placed

    def draw(self, trials: int, size: int, device: torch.device) -> Sample:
        return self.take(self.draw_rows(trials, size, device))

    @abstractmethod
    def draw_rows(self, trials: int, size: int, device: torch.device) -> Tensor:
        """The places in ``.x`` and ``.y`` of the rows that `draw` gives."""

    @abstractmethod
    def draw_bytes(self, size: int) -> int:
        """The memory that `draw_rows` needs for one trial."""

    def take(self, rows: Tensor) -> Sample:
        """The samples at these places (trials, size)."""
        x, y = (part.index_select(0, rows.flatten()).unflatten(0, rows.shape) for part in self.on(rows.device))
        return Sample(x, y, rows)


class Population(_DataSet):
    """The rows are the distribution: samples are drawn with replacement, and true risk is the exact mean over rows."""

    def draw_rows(self, trials: int, size: int, device: torch.device) -> Tensor:
        return torch.randint(len(self.x), (trials, size), device=device)

    def draw_bytes(self, size: int) -> int:
        return 8 * size

    def risks(
        self, predictors: Predictors, scorer: Scorer, draws: int, device: torch.device, trained_on: Sample | None
    ) -> Risks:
        mean = RunningMean()
        for _, values, masses in losses_in_chunks(predictors, scorer, *self.on(device)):
            mean.add(values, masses)
        return Risks.exact(mean.estimate().value, len(self.x))


class Holdout(_DataSet):
    """Real data: each trial trains on rows drawn without replacement, and is judged on all the others."""

    conditional = True

    def check_size(self, size: int) -> None:
        if size >= len(self.x):
            raise ValueError(
                f"a Holdout of {len(self.x)} rows needs smaller sizes, to leave rows to judge on; got {size}"
            )

    def draw_bytes(self, size: int) -> int:
        return 8 * len(self.x)

    def draw_rows(self, trials: int, size: int, device: torch.device) -> Tensor:
        self.check_size(size)
        parts = []
        for part in torch.arange(trials, device="cpu").split(chunk_length(8 * len(self.x), device)):
            parts.append(torch.rand(len(part), len(self.x), dtype=torch.float64, device=device).topk(size).indices)
        return torch.cat(parts)

    def risks(
        self, predictors: Predictors, scorer: Scorer, draws: int, device: torch.device, trained_on: Sample | None
    ) -> Risks:
        if trained_on is None or trained_on.rows is None:
            raise ValueError(
                "a Holdout cannot give a model's true risk, since it cannot know which rows the model was trained "
                "on; use empirical_risk on rows that the model has not seen, or a Population"
            )
        mean = RunningMean()
        for rows, values, masses in losses_in_chunks(predictors, scorer, *self.on(device)):
            # Rows outside this chunk land in a spare column at either end.
            columns = (trained_on.rows - rows.start + 1).clamp(0, values.shape[1] + 1)
            unseen = torch.ones(len(values), values.shape[1] + 2, dtype=torch.bool, device=values.device)
            unseen = unseen.scatter_(1, columns, False)[:, 1:-1]
            mean.add(torch.where(unseen, values, 0.0), unseen if masses is None else masses * unseen)
        held_out = mean.estimate()
        estimate = Estimate(held_out.value, held_out.stderr, len(self.x) - trained_on.rows.shape[1])
        return Risks(estimate, held_out.value.new_zeros(()))
