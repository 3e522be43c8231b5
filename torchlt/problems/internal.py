"""What `problems` shares with the rest of torchlt. It is not part of the public interface."""

from torchlt.problems._base import losses_in_chunks
from torchlt.problems._cdf import volume
from torchlt.problems._distributions import in_float64
from torchlt.problems._finite import is_data_set, numbered, table_of
from torchlt.problems._labels import Classes, read_predictions
from torchlt.problems._on_rows import OnRows, rows_or_tensors
from torchlt.problems._table import Table, finite_numbers

__all__ = [
    "Classes",
    "OnRows",
    "Table",
    "finite_numbers",
    "in_float64",
    "is_data_set",
    "losses_in_chunks",
    "numbered",
    "read_predictions",
    "rows_or_tensors",
    "table_of",
    "volume",
]
