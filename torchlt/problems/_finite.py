"""Problems made of a data set."""

import copy
from abc import abstractmethod
from functools import cached_property
from typing import Any, TypeGuard

import numpy as np
import torch
from torch import Tensor

from torchlt._core.memory import chunk_length
from torchlt._core.results import Estimate, RunningMean
from torchlt._data import rows as row_data
from torchlt._data.hashes import content_order
from torchlt._evaluation.predictors import Predictors
from torchlt._evaluation.scorer import Scorer
from torchlt.problems._base import Problem, Risks, Sample, losses_in_chunks
from torchlt.problems._labels import Classes, read_targets
from torchlt.problems._table import Table, read_inputs


class _DataSet(Problem):
    """Keeps its own copy of the rows, sorted by content so that their order in the input changes nothing."""

    classes: Classes | None = None
    """Labels that came as text, sorted. ``y`` holds places in it."""
    _table: Table | None = None  # of data that is more than finite numbers in memory
    _order: Tensor | None = None
    _placed: tuple[Tensor, Tensor] | None = None

    def __init__(self, x: Any, y: Any) -> None:
        targets, self.classes = read_targets(y)
        if targets.ndim == 0:
            raise ValueError("x and y need a row for each example, got a single number for y")
        inputs = read_inputs(x, len(targets))
        _check_shapes(inputs, targets)
        self._order = content_order(inputs, targets)
        if isinstance(inputs, Tensor):
            targets = targets.to(inputs.device)
        self.y = targets[self._order.to(targets.device)].contiguous()
        if isinstance(inputs, Tensor) and self.classes is None and inputs.isfinite().all():
            self.x = inputs[self._order.to(inputs.device)].contiguous()
            return
        # Numbers reach a learner as a tensor where its inputs do, and where they came in no kind of array.
        is_array = isinstance(inputs, Tensor) or row_data.is_mapped(inputs)
        as_given = self.classes is not None or (hasattr(y, "shape") and not is_array)
        self._table = Table(inputs, row_data.plain(y) if as_given else targets, self._order, self.classes)

    @cached_property
    def x(self) -> Tensor:
        """The sorted inputs as one tensor. A table with text or gaps has none, and the error names the column."""
        assert self._table is not None
        return self._table.numbers(torch.arange(len(self.y), device="cpu")[:, None])

    def on(self, device: torch.device) -> tuple[Tensor, Tensor]:
        if self._placed is None or self._placed[0].device != device:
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


def _scratch(shape: tuple[int, int], device: torch.device) -> Tensor:
    """Float64 memory that the next call can use again.

    torch aligns its blocks, so a freed one is too short for another of its size once a small result has settled
    beside it, and the heap grows by a block for each result. NumPy's blocks fit where they were.
    """
    if device.type == "cpu":
        return torch.from_numpy(np.empty(shape))
    return torch.empty(shape, dtype=torch.float64, device=device)


def _check_shapes(inputs: row_data.Tree, targets: Tensor) -> None:
    lengths = {row_data.length(leaf) for leaf in row_data.leaves(inputs)} - {None}
    shapes = row_data.map_leaves(lambda leaf: tuple(getattr(leaf, "shape", [row_data.length(leaf)])), inputs)
    if lengths != {len(targets)}:
        raise ValueError(f"x and y need a row for each example, got shapes {shapes} and {tuple(targets.shape)}")
    if targets.numel() == 0 or 0 in getattr(inputs, "shape", ()):
        raise ValueError(f"x and y must not be empty, got shapes {shapes} and {tuple(targets.shape)}")


def is_data_set(problem: Problem) -> TypeGuard[_DataSet]:
    """Whether this problem only picks rows. A subclass that works on their inputs needs those as numbers."""
    if not isinstance(problem, Population | Holdout):
        return False
    kind = Population if isinstance(problem, Population) else Holdout
    return all(getattr(type(problem), name) is getattr(kind, name) for name in ("draw", "take", "on", "risks", "truth"))


def table_of(problem: _DataSet, *, even_of_numbers: bool = False) -> Table | None:
    """The rows as they came. Plain numbers have no table, unless one is asked for."""
    if problem._table is not None or not even_of_numbers:
        return problem._table
    order = torch.arange(len(problem.y), device="cpu") if problem._order is None else problem._order
    unsorted = order.argsort().to(problem.x.device)
    return Table(problem.x[unsorted], problem.y[unsorted], order, None)


def numbered(problem: _DataSet, table: Table, targets: Tensor | None = None) -> Problem:
    """The same problem with the table's row numbers for inputs, and perhaps with other targets."""
    result = copy.copy(problem)
    result.x = table.row_numbers
    result.y = problem.y if targets is None else targets
    result._table = result._placed = None
    return result


class Population(_DataSet):
    """The rows are the distribution: samples are drawn with replacement, and true risk is the exact mean over rows.

    Args:
        x: A row for each example: an array, which may be memory-mapped, a data frame, a sparse matrix, a list of
            strings, or a mapping or tuple of those.
        y: The targets: numbers, or labels as text, which losses get as places in ``classes``.
    """

    def draw_rows(self, trials: int, size: int, device: torch.device) -> Tensor:
        return torch.randint(len(self.y), (trials, size), device=device)

    def draw_bytes(self, size: int) -> int:
        return 8 * size

    def risks(
        self, predictors: Predictors, scorer: Scorer, draws: int, device: torch.device, trained_on: Sample | None
    ) -> Risks:
        mean = RunningMean()
        for _, values, masses in losses_in_chunks(predictors, scorer, *self.on(device)):
            mean.add(values, masses)
        return Risks.exact(mean.estimate().value, len(self.y))


class Holdout(_DataSet):
    """Real data: each trial trains on rows drawn without replacement, and is judged on all the others.

    Args:
        x: A row for each example, in any form that `Population` takes.
        y: The targets: numbers, or labels as text, which losses get as places in ``classes``.
    """

    conditional = True

    def check_size(self, size: int) -> None:
        if size >= len(self.y):
            raise ValueError(
                f"a Holdout of {len(self.y)} rows needs smaller sizes, to leave rows to judge on; got {size}"
            )

    def draw_bytes(self, size: int) -> int:
        return 8 * len(self.y)

    def draw_rows(self, trials: int, size: int, device: torch.device) -> Tensor:
        self.check_size(size)
        rows = torch.empty(trials, size, dtype=torch.int64, device=device)
        for part in rows.split(chunk_length(8 * len(self.y), device)):
            keys = _scratch((len(part), len(self.y)), device).uniform_()
            part.copy_(keys.topk(size).indices)
        return rows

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
        estimate = Estimate(held_out.value, held_out.stderr, len(self.y) - trained_on.rows.shape[1])
        return Risks(estimate, held_out.value.new_zeros(()))
