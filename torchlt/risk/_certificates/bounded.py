"""Some models' losses on independent examples, checked and scaled into [0, 1]."""

import math
import threading
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing

import torch
from torch import Tensor, nn

from torchlt._core.inputs import TensorLike, as_tensor
from torchlt._core.random import checksum
from torchlt._core.ranks import Group, require_same
from torchlt._data import samplers
from torchlt._data.batches import Data, Target, require_examples
from torchlt._data.grouping import GroupSums, Named, over_ranks
from torchlt._data.reader import Reader
from torchlt._elementwise import can_check, working_dtype
from torchlt._evaluation.feed import Model
from torchlt._evaluation.held import Held
from torchlt._evaluation.late_checks import LateChecks
from torchlt._evaluation.modes import modules_within
from torchlt._evaluation.outputs import Output
from torchlt._evaluation.passes import Pass
from torchlt._evaluation.scorer import Scorer
from torchlt._evaluation.traits import Loss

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
        models: Sequence[Model | None],
        data: Data,
        loss: Loss,
        *,
        loss_range: TensorLike,
        target: Target,
        output: Output,
        groups: TensorLike,
        batch_size: int | None,
        group: Group,
        progress: bool,
    ) -> None:
        self.checks = LateChecks()
        self.scorer = Scorer(loss, self.checks)
        self.counts_errors = self.scorer.traits.counts_errors
        self.low, self.high = _read_range(loss_range, self.counts_errors, loss)
        reader = Reader(data, target=target, groups=groups, batch_size=batch_size, independent=True)
        self.run = Pass(models, reader, self.scorer, output, group, progress)
        self.run.keeps_gradients = False
        self.count, self.group, self.groups = len(models), group, reader.grouping
        self.binary = self.counts_errors and groups is None
        """Whether each unit is one decision, right or wrong. Several targets for an example clear it."""
        self.examples = 0
        self._ignores_some = self._reads_signs = False

    def require_same(self, **settings: object) -> None:
        """Refuse a call that differs between ranks."""
        shared = {"loss_range": (self.low, self.high), "groups given": self.groups is not None}
        require_same(lambda: settings | shared | {"loss": self.scorer.description()}, self.group)

    def subject(self) -> str:
        risk = "error rate" if self.counts_errors else "expected loss"
        risk += ", as a mean over each example's counted targets," * self._ignores_some
        return risk if self.groups is None else f"{risk} on a new group"

    def assumptions(self) -> tuple[str, ...]:
        units = "examples" if self.groups is None else "groups, each counting once whatever its size,"
        loader = self.run.reader.loader
        lines = {
            f"the {units} are independent draws from the distribution of interest, in any order": True,
            "each prediction depends on its own example alone, and on no randomness shared with others": True,
            f"the loss lies in [{self.low:g}, {self.high:g}] on every possible example": not self.counts_errors,
            "the sampler chose its rows without regard to what they hold": samplers.is_own_choice(loader.samplers),
            "no two workers or ranks gave the same row, even with other augmentation": loader.names_workers
            or self.run.shards.by_content,
            "a prediction of −1 means class 0": self._reads_signs,
        }
        return tuple(line for line, applies in lines.items() if applies)

    def __iter__(self) -> Iterator[Tensor]:
        if self.groups is None and self.group is None:
            yield from (values for values, *_ in self._of_examples())
        else:
            yield self._of_all_ranks()
        require_examples(self.examples)

    def _of_all_ranks(self) -> Tensor:
        def read() -> tuple[Named, int, tuple[bool, ...], object]:
            named = self._of_rows() if self.groups is None else self._of_groups(GroupSums(self.groups, self.count + 1))
            models = [] if self.group is None else [m for feed in self.run.feeds for m in modules_within(feed.module)]
            weights = [checksum(*model.parameters(), *model.buffers()) for model in models]
            return named, self.examples, (not self.binary, self._ignores_some, self._reads_signs), weights

        parts, counts, flags, weights = zip(*self.run.shards.gather(read), strict=True)
        if any(theirs != weights[0] for theirs in weights):
            raise ValueError(
                "the ranks hold different weights or buffers, so there is no one model to certify; list models in one "
                "order, and if copies have drifted, broadcast each of model.state_dict().values() from rank 0"
            )
        is_graded, self._ignores_some, self._reads_signs = map(any, zip(*flags, strict=True))
        self.examples, self.binary = sum(counts), not is_graded
        if self.groups is None:
            return torch.cat([values for _, values in parts], 1)
        sums = over_ranks(parts)
        return (sums[:-1] / sums[-1]).clamp(0, 1)

    def _of_rows(self) -> Named:
        none = torch.zeros(self.count, 0, dtype=torch.float64, device="cpu")
        return [], torch.cat([none, *(values for values, *_ in self._of_examples())], 1)

    def _of_groups(self, sums: GroupSums) -> Named:
        """Each model's summed loss in each group, and in a last row the group's size."""
        for values, codes in self._of_examples():
            sums.add(torch.cat([values, torch.ones_like(values[:1])]), codes)
        return sums.named()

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
        self._reads_signs = self.scorer.reads_minus_one_as_zero()

    def _outputs(self) -> Generator[list[Tensor], None, None]:
        """The batches of `Pass.outputs`. Small ones are joined."""
        held, thread = Held(), threading.get_ident()

        def in_this_thread(module: nn.Module, args: object) -> None:
            if not torch.compiler.is_compiling() and threading.get_ident() == thread:
                _refuse_batch_statistics(module)

        for feed in self.run.feeds:
            for part in (part for module in modules_within(feed.module) for part in module.modules()):
                _refuse_batch_statistics(part)
        watch = nn.modules.module.register_module_forward_pre_hook(in_this_thread)
        with watch, closing(self.run.outputs()) as batches:
            for columns in batches:
                watch.remove()
                yield from held.add(*(column.detach() for column in columns))
            yield from held.release()

    @torch.no_grad()
    def _scored(self, batch: list[Tensor]) -> list[Tensor]:
        """From a batch of `_outputs`: the losses (examples, models) where they were computed, the share of each
        example's targets that counts, and any groups."""
        pairs = [batch[2 * number : 2 * number + 2] for number in range(self.count)]
        self.scorer.check_target(batch[1])
        self.binary = self.binary and batch[1][0].numel() == 1
        columns, shares = zip(
            *(self._losses(*self.run.on_device(number, *pair)) for number, pair in enumerate(pairs)), strict=True
        )
        losses = torch.stack([column.to(columns[0].device) for column in columns]).T
        return [losses, shares[0], *batch[2 * self.count :]]

    def _losses(self, output: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        values, masses = self.scorer.per_example(output, y)
        # A float32 output that was clamped to the range may pass its end by a rounding, and so may a loss.
        eps = torch.finfo(working_dtype(output.dtype)).eps
        eps = max(eps, torch.finfo(values.dtype).eps) if values.is_floating_point() else 0
        slack = 4 * eps * max(-self.low, self.high)
        values = values.double()
        shares = torch.ones_like(values)
        if masses is not None:
            ignored = getattr(self.scorer.loss, "ignore_index", None)
            counts = shares * y[0].numel() if ignored is None else (y.double() != ignored).reshape(len(y), -1).sum(1)
            self.checks.run(_require_equal_weights, masses - counts)
            values = torch.where(counts > 0, values / masses, self.low)
            shares = counts.double() / y[0].numel()
        self.checks.run(self._require_in_range, values, slack)
        return values, shares

    def _require_in_range(self, values: Tensor, slack: float) -> None:
        inside = (values >= self.low - slack) & (values <= self.high + slack)
        if not inside.all():
            first = values[~inside][0].item()
            cure = _WHY_NAN if math.isnan(first) else _HOW_TO_BOUND
            raise ValueError(f"a loss of {first} is outside the range [{self.low}, {self.high}]: {cure}")

    def _fetched(self, chunk: list[Tensor]) -> list[Tensor]:
        self.checks.catch_up()  # no loss leaves unchecked
        values, shares, *codes = (part.cpu() for part in chunk)
        if (shares < 1).any():  # an example with no target that counts is no example
            self._ignores_some = self._ignores_some or not self.binary
            values, *codes = (part[shares > 0] for part in (values, *codes))
        self.examples += len(values)
        scaled = (values.T.contiguous() - self.low) / (self.high - self.low)
        return [scaled.clamp(0, 1), *codes]


def _require_equal_weights(excess: Tensor) -> None:
    if (excess != 0).any():
        raise ValueError("a certificate counts every example equally, so the loss must have no weights")


def _refuse_batch_statistics(module: nn.Module) -> None:
    is_scripted_norm = getattr(module, "original_name", "").startswith("BatchNorm")
    if (isinstance(module, nn.modules.batchnorm._BatchNorm) or is_scripted_norm) and getattr(
        module, "running_mean", 0
    ) is None:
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
