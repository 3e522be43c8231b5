"""Reading a saved result, or what a checkpoint folder holds so far."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchlt._core import storage
from torchlt._trials import Block, Columns
from torchlt._trials.checkpoint import Checkpoint
from torchlt.risk._experiments.bias_variance import GroupSums
from torchlt.risk._experiments.gap_result import RiskGap

Finished = dict[int, list[tuple[Block, Columns]]]
"""For each size, its blocks in order."""


def load(path: storage.Location) -> Any:
    """Read a saved result or a checkpoint folder, with tensors on the CPU. Nothing is changed, and no code is run.

    Args:
        path: A file that a result's ``save`` wrote, or a folder given as ``checkpoint=``, finished or not.

    Returns:
        From a file, the result. From the folder of a `risk_gap`, a `RiskGap` of its finished trials. From another
        experiment's, a dictionary from each size to its stored columns, with the trials' numbers under ``"trial"``.
        From a sweep's, a dictionary from each position in ``values`` to that of its subfolder.
    """
    if not Path(path).is_dir():
        return storage.load(path)
    checkpoint = Checkpoint(path, 0)
    settings = checkpoint.settings()
    finished: Finished = defaultdict(list)
    for block, columns in checkpoint.finished():
        finished[block.size].append((block, columns))
    if not finished and not settings:
        return _sweep(Path(path))
    # The columns tell the experiment even if its description is damaged.
    names = {name for blocks in finished.values() for name in blocks[0][1]}
    if "true" in names or settings.get("experiment") == "risk_gap":
        # Version 1 folders name the problem's class, and say no more.
        return _risk_gap(finished, settings.get("conditional", settings.get("problem") == "Holdout"))
    return {size: _joined(blocks) for size, blocks in finished.items()}


def _sweep(folder: Path) -> dict[int, Any]:
    positions = [path.name.removeprefix("value") for path in folder.glob("value*") if any(path.glob("*.npz"))]
    if not any(map(str.isdecimal, positions)):
        raise ValueError(f"{folder} is not a checkpoint folder, or its experiment had not begun")
    return {
        position: load(folder / f"value{position}") for position in sorted(map(int, filter(str.isdecimal, positions)))
    }


def _trial_numbers(blocks: list[tuple[Block, Columns]]) -> Tensor:
    return torch.cat([torch.arange(block.first, block.first + block.kept, device="cpu") for block, _ in blocks])


def _joined(blocks: list[tuple[Block, Columns]]) -> Columns:
    table = {"trial": _trial_numbers(blocks)}
    if "sums" in blocks[0][1]:
        sums = GroupSums(int(table["trial"].max()) + 1)
        for block, columns in blocks:
            sums.add(block, columns)
        return table | sums.columns
    return table | {
        name: torch.cat([columns[name][: block.kept] for block, columns in blocks]) for name in blocks[0][1]
    }


def _risk_gap(finished: Finished, conditional: bool) -> RiskGap:
    tables = [_joined(blocks) for blocks in finished.values()]
    shape = (len(tables), max((int(table["trial"].max()) + 1 for table in tables), default=0))
    empirical, true = torch.full((2, *shape), torch.nan, dtype=torch.float64, device="cpu")
    shared = true.new_zeros(len(tables))
    missing = torch.ones(shape, dtype=torch.bool, device="cpu")
    for row, table in enumerate(tables):
        empirical[row, table["trial"]] = table["empirical"].double()
        true[row, table["trial"]] = table["true"].double()
        missing[row, table["trial"]] = False
        shared[row] = table["shared"].sum() / len(table["trial"]) ** 2
    return RiskGap(tuple(finished), empirical, true, shared, conditional, missing if missing.any() else None)
