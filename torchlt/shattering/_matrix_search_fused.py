# mypy: allow-untyped-decorators
"""The test of candidate columns against a node's cells, which never leave registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_COLUMNS = 32


@triton.jit
def _popcount(x: tl.tensor) -> tl.tensor:
    """The compiler knows this pattern, and emits one instruction."""
    x = x - ((x >> 1) & 0x55555555)
    x = (x & 0x33333333) + ((x >> 2) & 0x33333333)
    return (((x + (x >> 4)) & 0x0F0F0F0F) * 0x01010101 >> 24).to(tl.int32)


@triton.jit
def _splitting_columns(
    columns_at: tl.tensor,
    rows_at: tl.tensor,
    chosen_at: tl.tensor,
    candidates_at: tl.tensor,
    count: tl.tensor,
    WORDS: tl.constexpr,
    DEPTH: tl.constexpr,
    NEEDED: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    # The grid is flat, since only its first axis may be longer than 65,535.
    across = tl.cdiv(count, COLUMNS)
    node = (tl.program_id(0) // across).to(tl.int64)
    column = (tl.program_id(0) % across).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    word = tl.arange(0, WORDS)
    live = column < count
    alive = tl.load(candidates_at + node * count + column, live, other=0).to(tl.int32)
    tile = tl.load(columns_at + column[:, None] * WORDS + word[None, :], live[:, None], other=0).to(tl.uint32)
    rows = tl.load(rows_at + word).to(tl.uint32)
    number = 0
    while (number < 2**DEPTH) & (tl.max(alive) > 0):
        cell = rows
        for level in tl.static_range(DEPTH):
            bits = tl.load(columns_at + tl.load(chosen_at + node * DEPTH + level) * WORDS + word)
            cell = cell & (bits ^ -((number >> level) & 1)).to(tl.uint32)
        inside = tl.sum(_popcount(tile & cell[None, :]), 1)
        alive = tl.where(tl.minimum(inside, tl.sum(_popcount(cell)) - inside) >= NEEDED, alive, 0)
        number += 1
    tl.store(candidates_at + node * count + column, alive.to(tl.uint8), live)


def splitting_columns(columns: Tensor, rows: Tensor, chosen: Tensor, candidates: Tensor, left: int) -> Tensor:
    """Strike out, in place, the candidates that leave a cell too small for ``left`` more columns."""
    padding = (0, triton.next_power_of_2(len(rows)) - len(rows))
    columns, rows = (torch.nn.functional.pad(words, padding).view(torch.int32) for words in (columns, rows))
    candidates = candidates.contiguous()
    with torch.cuda.device_of(rows):
        _splitting_columns[(len(chosen) * triton.cdiv(len(columns), _COLUMNS),)](
            columns,
            rows,
            chosen if chosen.numel() else chosen.new_zeros(1),
            candidates.view(torch.uint8),
            len(columns),
            WORDS=len(rows),
            DEPTH=chosen.shape[1],
            NEEDED=1 << left - 1,
            COLUMNS=_COLUMNS,
            num_warps=max(1, len(rows) // 32),
        )
    return candidates
