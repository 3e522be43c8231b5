"""Passes over the blocks, a few at a time, shared among the ranks of a group."""

from collections.abc import Callable, Iterator

from torch import Tensor

from torchlt._core.memory import chunk_length
from torchlt._core.ranks import rank_and_count
from torchlt.gp._crew import Crew
from torchlt.gp._vecchia.layout import Blocks
from torchlt.gp._vecchia.tables import Table

_TEMPORARIES = 4  # of the size of a chunk's matrices


def blocks_at_once(table: Table, size: int) -> int:
    return chunk_length(8 * _TEMPORARIES * table.matrices * size * size, table.problem.x.device)


def chunks(crew: Crew, table: Table, blocks: Blocks) -> Iterator[Blocks]:
    """This rank's blocks."""
    rank, ranks = rank_and_count(crew.group)
    mine = blocks.some(slice(rank, None, ranks))
    count, length = len(mine.places), blocks_at_once(table, mine.places.shape[1])
    with crew.bar(count, "block") as bar:
        for first in range(0, count, length):
            chunk = mine.some(slice(first, first + length))
            yield chunk
            bar.update(len(chunk.places))


def by_place(crew: Crew, table: Table, blocks: Blocks, width: int, of_members: Callable[[Blocks], Tensor]) -> Tensor:
    """Results (blocks, members, width), as a row for each place."""

    def work() -> list[Tensor]:
        count = len(table.places.rows)
        results = table.problem.mean.new_zeros(count + 1, width)  # padding goes to the last row
        for chunk in chunks(crew, table, blocks):
            results[chunk.members.masked_fill(~chunk.is_member, count)] = of_members(chunk)
        return [results[:count]]

    return crew.summed(work)[0]
