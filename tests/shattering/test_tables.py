import pytest
from scipy import sparse

from torchlt.hypotheses import Boxes, Halfspaces
from torchlt.shattering import count

SQUARE = [[0, 0], [0, 1], [1, 0], [1, 1]]


@pytest.mark.parametrize("kind", [sparse.csr_matrix, sparse.coo_array])
def test_a_sparse_matrix_counts_as_its_rows_do(kind):
    assert count(Halfspaces(2), kind(SQUARE)) == count(Halfspaces(2), SQUARE)


@pytest.mark.parametrize(("library", "kind"), [("pandas", "DataFrame"), ("polars", "DataFrame"), ("pyarrow", "table")])
def test_a_frame_keeps_large_integers_beside_floats(library, kind):
    frame = getattr(pytest.importorskip(library), kind)
    assert count(Boxes(2), frame({"a": [2**60, 2**60 + 1], "b": [0.5, 0.5]})) == 2**2
    with pytest.raises((TypeError, ValueError), match="points must"):
        count(Boxes(2), frame({"a": [1, None], "b": [0.5, 0.5]}))
