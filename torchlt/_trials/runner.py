"""Running an experiment's blocks, on one rank or many."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchlt._core.inputs import Device, as_device, as_integer
from torchlt._core.memory import require_memory
from torchlt._core.progress import progress_bar
from torchlt._core.random import derive_seed, seeded
from torchlt._core.ranks import Group, gather, rank_and_count
from torchlt._core.storage import Location
from torchlt._evaluation.predictors import without_autocast
from torchlt._trials.blocks import Block, Columns, block_length
from torchlt._trials.checkpoint import Checkpoint, reproduces

_ROUND_BYTES, _ROUND_BLOCKS = 2**27, 32  # ranks meet seldom, so that they seldom wait for one another


class Runner:
    """Runs ``trials`` trials at each size, with the global generators seeded for each block.

    ``describe`` gives the settings that can be compared as plain values. It is called only for a group or a checkpoint.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        trials: int,
        *,
        seed: int,
        device: Device,
        group: Group,
        checkpoint: Location | None,
        progress: bool,
        describe: Callable[[], dict[str, Any]],
    ) -> None:
        self.sizes, self.trials, self.seed = sizes, as_integer(trials, "trials"), as_integer(seed, "seed", 0)
        self.device, self.group, self.describe = as_device(device), group, describe
        self.rank, self.ranks = rank_and_count(group)
        self.progress = progress and self.rank == 0
        self.checkpoint = None if checkpoint is None else Checkpoint(checkpoint, self.seed)
        what = f"the table of {self.trials:,} trials at {len(sizes)} sizes"
        require_memory(64 * self.trials * len(sizes), self.device, what)

    def blocks(
        self, run_block: Callable[[Block], Columns], trial_bytes: Callable[[int], int | None], longest: int = 1000
    ) -> Iterator[tuple[Block, Columns]]:
        """Yield each block with its results, size after size, in order, on every rank."""

        def run(block: Block) -> Columns:
            with seeded(block.seed("block"), self.device), without_autocast(self.device):
                return run_block(block)

        def finish(block: Block) -> Columns:
            columns = None if self.checkpoint is None else self.checkpoint.load(block)
            if columns is None:
                columns = run(block)
                if self.checkpoint is not None:
                    self.checkpoint.save(block, columns)
            return columns

        lengths, holders = self._plan(run, trial_bytes, longest)
        blocks = [
            Block(size, lengths[size], number, min(lengths[size], self.trials - first), self.seed)
            for size in self.sizes
            for number, first in enumerate(range(0, self.trials, lengths[size]))
        ]
        results = map(finish, blocks) if self.group is None else self._shared(blocks, holders, finish)
        with progress_bar(self.trials * len(self.sizes), "trial", self.progress) as bar:
            for block, columns in zip(blocks, results, strict=True):
                bar.update(block.kept)
                yield block, _moved(columns, self.device)

    def table(
        self, run_block: Callable[[Block], Columns], trial_bytes: Callable[[int], int | None], longest: int = 1000
    ) -> Columns:
        """Join results that have a row for each trial into tensors of shape (sizes, trials, ...)."""
        parts: dict[str, list[Tensor]] = {}
        for block, columns in self.blocks(run_block, trial_bytes, longest):
            for name, values in columns.items():
                parts.setdefault(name, []).append(values[: block.kept])
        return {name: torch.cat(rows).unflatten(0, (len(self.sizes), self.trials)) for name, rows in parts.items()}

    def _plan(
        self, run: Callable[[Block], Columns], trial_bytes: Callable[[int], int | None], longest: int
    ) -> tuple[dict[int, int], list[set[Block]]]:
        """Each size's block length, and the blocks that each rank has stored, once all are known to agree."""
        probe = Block.probe(min(self.sizes), self.seed)

        def prepare() -> tuple[dict[str, Any], Columns, set[Block]]:
            with seeded(derive_seed(self.seed, "plan"), self.device):
                lengths = {size: block_length(trial_bytes(size), self.device, longest) for size in self.sizes}
            plan = {"lengths": lengths, "sizes": self.sizes, "trials": self.trials, "checkpoint": bool(self.checkpoint)}
            if self.checkpoint is None and self.ranks == 1:
                return plan, {}, set()
            settings = self.describe() | {"seed": self.seed, "kind of device": self.device.type}
            stored = set() if self.checkpoint is None else self.checkpoint.open(settings, lengths, probe, run)
            return settings | plan, _moved(run(probe), torch.device("cpu")) if self.ranks > 1 else {}, stored

        plans, probes, holders = zip(*gather(prepare, self.group), strict=True)

        def agree() -> None:
            differing = [name for name, value in plans[0].items() if plans[self.rank].get(name) != value]
            if differing or not reproduces(probes[0], probes[self.rank], probe, run):
                raise ValueError(
                    f"rank {self.rank} has another experiment than rank 0: they differ in "
                    f"{differing[0] if differing else 'the result of one trial'}. Every rank needs the whole problem, "
                    "the same learner and the same thread count; seed anything random that you build them from"
                )

        gather(agree, self.group)
        return plans[0]["lengths"], list(holders)

    def _shared(
        self, blocks: list[Block], holders: list[set[Block]], finish: Callable[[Block], Columns]
    ) -> Iterator[Columns]:
        """A stored block goes to a rank that has it, since folders may be local. The others are dealt out in turn."""
        owners, dealt = [], 0
        for index, block in enumerate(blocks):
            able = [rank for rank, stored in enumerate(holders) if block in stored]
            owners.append(able[index % len(able)] if able else dealt % self.ranks)
            dealt += not able

        def run_own(span: range) -> dict[int, Columns]:
            return {i: _moved(finish(blocks[i]), torch.device("cpu")) for i in span if owners[i] == self.rank}

        first, each = 0, 1
        while first < len(blocks):
            span = range(first, min(len(blocks), first + each * self.ranks))
            done = {i: columns for part in gather(partial(run_own, span), self.group) for i, columns in part.items()}
            yield from (done[i] for i in span)
            largest = max(sum(values.nbytes for values in columns.values()) for columns in done.values())
            first, each = span.stop, max(1, min(_ROUND_BLOCKS, _ROUND_BYTES // (largest * self.ranks)))


def _moved(columns: Columns, device: torch.device) -> Columns:
    return {name: values.to(device) for name, values in columns.items()}
