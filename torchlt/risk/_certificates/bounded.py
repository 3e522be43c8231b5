"""Some models' losses on independent examples, checked and scaled into [0, 1]."""

import math
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from typing import Any

import torch
from torch import Tensor, nn

from torchlt import losses
from torchlt._core.inputs import TensorLike, as_tensor
from torchlt._core.progress import progress_bar
from torchlt._core.random import checksum, preserved_state
from torchlt._core.ranks import Group, require_same
from torchlt._data.batches import Data, Held, require_examples
from torchlt._data.grouping import Grouping, encode
from torchlt._data.loaders import Reader, unwrapped
from torchlt._data.shards import Shards
from torchlt._data.transfer import sent
from torchlt._elementwise import can_check
from torchlt._evaluation.late_checks import LateChecks
from torchlt._evaluation.predictors import Feed, Model, evaluating
from torchlt._evaluation.scorer import Loss, Scorer

_FETCHED_BYTES = 2**23  # of losses, for each copy to the host
_WHY_NAN = "the model's output is NaN or, on a card, a label names a class that it does not score"
_HOW_TO_BOUND = (
    "clamp each example's loss and state its range, as in loss=lambda p, y: (p - y).square().clamp(max=4), "
    "loss_range=(0, 4), with limits chosen before you see this data"
)


class BoundedLosses:
    """Iterating gives chunks (models, units) in float64 on the CPU. A unit is an example, or a group of them."""

    def __init__(
        self,
        models: Sequence[Model],
        data: Data,
        loss: Loss,
        loss_range: TensorLike,
        groups: TensorLike,
        batch_size: int | None,
        group: Group,
        progress: bool,
    ) -> None:
        self.checks = LateChecks()
        self.feeds, self.scorer = [Feed(model) for model in models], Scorer(loss, self.checks)
        self.data, self.batch_size, self.progress = unwrapped(data), batch_size, progress
        self.counts_errors = type(self.scorer.loss) in (losses.ZeroOneLoss, losses.LargeDeviationLoss)
        self.low, self.high = _read_range(loss_range, self.counts_errors, loss)
        self.shards = Shards(self.data, group)
        self.groups = None if groups is None else Grouping(groups, self.data)
        self.binary = self.counts_errors and groups is None
        """Whether each unit is one decision, right or wrong. Several targets for an example clear it."""
        self.examples = 0

    def require_same(self, **settings: object) -> None:
        """Refuse a call that differs between ranks."""
        shared = {"loss_range": (self.low, self.high), "groups given": self.groups is not None}
        require_same(lambda: settings | shared | {"loss": self.scorer.description()}, self.shards.group)

    def subject(self) -> str:
        risk = "error rate" if self.counts_errors else "expected loss"
        return risk if self.groups is None else f"{risk} on a new group"

    def assumptions(self) -> tuple[str, ...]:
        units = "examples" if self.groups is None else "groups, each counting once whatever its size,"
        lines = [
            f"the {units} are independent draws from the distribution of interest, in any order",
            "each prediction depends on its own example alone, and on no randomness shared with others",
        ]
        if not self.counts_errors:
            lines.append(f"the loss lies in [{self.low:g}, {self.high:g}] on every possible example")
        return tuple(lines)

    def __iter__(self) -> Iterator[Tensor]:
        if self.groups is None and self.shards.group is None:
            yield from (values for values, *_ in self._of_examples())
        else:
            yield self._of_all_ranks()
        require_examples(self.examples)

    def _of_all_ranks(self) -> Tensor:
        def read() -> tuple[Tensor, list[Any], int, bool, object]:
            parts = [self._of_groups(self.groups)] if self.groups is not None else [v for v, *_ in self._of_examples()]
            values = (
                torch.cat(parts, 1) if parts else torch.zeros(len(self.feeds), 0, dtype=torch.float64, device="cpu")
            )
            models = [] if self.shards.group is None else [feed.module for feed in self.feeds]
            weights = [checksum(*m.parameters(), *m.buffers()) for m in models if m is not None]
            return values, list(self.groups.numbers if self.groups else ()), self.examples, self.binary, weights

        parts, names, counts, binary, weights = zip(*self.shards.gather(read), strict=True)
        if any(theirs != weights[0] for theirs in weights):
            raise ValueError(
                "the ranks hold different weights or buffers, so there is no one model to certify; list models in one "
                "order, and if copies have drifted, broadcast each of model.state_dict().values() from rank 0"
            )
        self.examples, self.binary, values = sum(counts), all(binary), torch.cat(parts, 1)
        if self.groups is None:
            return values
        joint: dict[Any, int] = {}
        codes = encode([name for theirs in names for name in theirs], joint)  # a group may span ranks
        sums = values.new_zeros(len(values), len(joint)).index_add_(1, codes, values)
        sums = sums[:, sums[-1] > 0]
        return (sums[:-1] / sums[-1]).clamp(0, 1)

    def _of_groups(self, groups: Grouping) -> Tensor:
        """Each model's summed loss in each group, and in a last row the group's size."""
        chunks = list(self._of_examples())
        sums = torch.zeros(len(self.feeds) + 1, len(groups.numbers), dtype=torch.float64, device="cpu")
        for values, codes in chunks:
            sums.index_add_(1, codes, torch.cat([values, torch.ones_like(values[:1])]))
        return sums

    def _of_examples(self) -> Iterator[list[Tensor]]:
        """Chunks of scaled losses (models, examples) on the CPU, each followed by its groups if there are any."""
        held = Held(_FETCHED_BYTES)
        # Closing gives the caller its modes back at once, even if a check fails.
        with self.checks, closing(self._outputs()) as outputs:
            for batch in outputs:
                scored = self._scored(batch)
                is_at_hand = can_check(scored)
                yield from map(self._fetched, [scored] if is_at_hand else held.add(*scored))
            yield from map(self._fetched, held.release())

    def _outputs(self) -> Generator[list[Tensor], None, None]:
        """Each model's outputs, the targets and perhaps their groups. Small batches are joined."""
        held, last = Held(), self.feeds[-1]
        with ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            stack.enter_context(preserved_state(last.device or torch.device("cpu")))
            for feed in self.feeds:
                stack.enter_context(evaluating(feed.model))
            bar = stack.enter_context(progress_bar(None, "example", self.progress))
            watch = stack.enter_context(nn.modules.module.register_module_forward_pre_hook(_refuse_batch_statistics))
            for x, y, *codes in (
                self.groups.batches(self.batch_size) if self.groups else Reader(self.data, self.batch_size)
            ):
                self.shards.note(x, y)
                # A model may change its input in place.
                outputs = [
                    feed.predict(sent(x if feed is last else x.clone(), feed.device, self.data)) for feed in self.feeds
                ]
                if self.examples == 0:
                    watch.remove()
                self.examples += len(x)
                bar.update(len(x))
                yield from held.add(*outputs, y, *codes)
            yield from held.release()

    def _scored(self, batch: list[Tensor]) -> list[Tensor]:
        """From a batch of `_outputs`, the losses (examples, models) where they were computed, and any groups."""
        outputs = batch[: len(self.feeds)]
        y, *codes = batch[len(self.feeds) :]
        self.scorer.check_target(y)
        self.binary = self.binary and y[0].numel() == 1
        columns = [self._losses(output, sent(y, output.device, self.data)) for output in outputs]
        return [torch.stack([column.to(columns[0].device) for column in columns]).T, *codes]

    def _losses(self, output: Tensor, y: Tensor) -> Tensor:
        values, masses = self.scorer.per_example(output, y)
        slack = 4 * torch.finfo(values.dtype).eps * max(-self.low, self.high) if values.is_floating_point() else 0
        values = values.double()
        if masses is not None:
            self.checks.run(_require_masses, masses, y[0].numel())
            values = values / masses
        self.checks.run(self._require_in_range, values, slack)
        return values

    def _require_in_range(self, values: Tensor, slack: float) -> None:
        inside = (values >= self.low - slack) & (values <= self.high + slack)
        if not inside.all():
            first = values[~inside][0].item()
            cure = _WHY_NAN if math.isnan(first) else _HOW_TO_BOUND
            raise ValueError(f"a loss of {first} is outside the range [{self.low}, {self.high}]: {cure}")

    def _fetched(self, chunk: list[Tensor]) -> list[Tensor]:
        self.checks.catch_up()  # no loss leaves unchecked
        values, *codes = chunk
        scaled = (values.cpu().T.contiguous() - self.low) / (self.high - self.low)
        return [scaled.clamp(0, 1), *codes]


def _require_masses(masses: Tensor, targets_per_example: int) -> None:
    if (masses != targets_per_example).any():
        raise ValueError(
            "a certificate counts every example equally, so the loss must have no weights or ignored targets"
        )


def _refuse_batch_statistics(module: nn.Module, args: object) -> None:
    if isinstance(module, nn.modules.batchnorm._BatchNorm) and module.running_mean is None:
        raise ValueError(
            "this model's batch norm has no running statistics, so each prediction depends on the rest of its batch "
            "and errors are not independent; build it with track_running_stats=True"
        )


def _read_range(loss_range: TensorLike, counts_errors: bool, loss: Loss) -> tuple[float, float]:
    if loss_range is None and not counts_errors:
        raise ValueError(f"no sample can certify an unbounded loss, and {loss!r} has no known range: {_HOW_TO_BOUND}")
    low, high = (0.0, 1.0) if loss_range is None else as_range(loss_range)
    if counts_errors and (low, high) != (0, 1):
        raise ValueError(f"this loss has the range (0, 1), got loss_range={loss_range!r}; leave it out")
    return low, high


def as_range(loss_range: TensorLike) -> tuple[float, float]:
    ends = as_tensor(loss_range, "loss_range").double()
    if ends.shape != (2,) or not 0 < ends[1] - ends[0] < math.inf:
        raise ValueError(f"loss_range must be two finite numbers (low, high), with low < high, got {loss_range!r}")
    return ends[0].item(), ends[1].item()
