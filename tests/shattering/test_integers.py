"""Points that scale to small integers are read on their device, and give the matrices that Python's integers do."""

import numpy as np
import pytest
import torch

from torchlt import hypotheses as H
from torchlt import shattering
from torchlt._geometry.arrangement import integers
from torchlt._geometry.points import Points

each_class = pytest.mark.parametrize("cls", [H.Halfspaces(2), H.Halfspaces(2, homogeneous=True), H.Balls(2)], ids=repr)


def grid(sets, n, device):
    return torch.randint(-3, 4, (sets, n, 2), dtype=torch.float64, device=device)


@each_class
@pytest.mark.parametrize("n", [1, 2, 7])
@pytest.mark.parametrize("scale", [0.0, 1.0, 0.375, 1001.0, 2.0**-1074, 2.0**1021])
def test_scaled_grids_stay_on_the_device(cls, n, scale, device):
    points = Points(scale * grid(20, n, device))
    vectors, is_small = cls._small_vectors(points.values)
    assert is_small.all()
    assert vectors.tolist() == cls._exact_vectors(cls.on_grid(points)).tolist()


@each_class
@pytest.mark.parametrize("stray", [0.1, 2.0**26 + 5, 2.0**-61, -(2.0**-62), -(2.0**-1074), 1e300])
def test_a_set_that_needs_large_integers_is_handed_on(cls, stray, device):
    x = grid(3, 6, device)
    x[:, :2] = torch.tensor([[0.0, 0.0], [1.0, 1.0]])
    x[1, 2, 0] = stray
    assert cls._small_vectors(x)[1].tolist() == [True, False, True]
    assert shattering.count(cls, x).tolist() == [shattering.count(cls, one).item() for one in x]


def test_independent_columns_of_every_rank(device):
    matrices = torch.randint(-1, 2, (200, 3, 4), dtype=torch.float64) * torch.randint(2, (200, 1, 4))
    ranks = [np.linalg.matrix_rank(matrices[:, :, :end].numpy()) for end in range(1, 5)]
    rises = np.diff(ranks, axis=0, prepend=0).T
    assert set(ranks[-1]) == {0, 1, 2, 3}
    assert integers.independent_columns(matrices.to(device)).tolist() == rises.astype(bool).tolist()
