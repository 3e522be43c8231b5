"""The member of greatest weight, against a search through every labeling."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.shattering.test_contract import each_class, exact, point_sets
from torchlt import hypotheses as H
from torchlt import shattering
from torchlt._geometry.points import read_points


def check(cls, batch, weights, all_labelings):
    found = cls.heaviest(read_points(batch, cls.dim)[0], weights)
    for labels, theirs, rows in zip(found, weights, all_labelings, strict=True):
        assert (labels[:, None] == rows).all(-1).any(-1).all()
        assert (labels * theirs).sum(-1).equal((theirs @ rows.double().T).amax(1))


@each_class
@settings(max_examples=10)
@given(data=st.data())
def test_it_agrees_with_the_oracle(cls, oracle, data):
    batch = data.draw(point_sets(cls, 2))
    weights = torch.randint(-3, 4, (2, 12, len(batch[0]))).double()
    check(cls, batch, weights, [torch.tensor(list(oracle(exact(points)))) for points in batch])


SHAPES = {
    "generic": lambda *shape: torch.randn(shape, dtype=torch.float64),
    "grid": lambda *shape: torch.randint(-2, 3, shape).double(),
    "rounded grid": lambda *shape: torch.randint(-2, 3, shape).double() * 0.1 + 0.7,
    "line": lambda *shape: torch.rand(*shape[:-1], 1, dtype=torch.float64) * torch.tensor([1, 0.3][: shape[-1]]),
    "circle": lambda *shape: torch.nn.functional.normalize(torch.randn(shape, dtype=torch.float64), dim=-1),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    "cls",
    [H.Thresholds(), H.Intervals(2), H.Halfspaces(1), H.Balls(1), H.Boxes(2), H.Halfspaces(2), H.Balls(2)],
    ids=repr,
)
def test_scans_agree_with_the_labelings(cls, shape, device):
    batch = SHAPES[shape](3, 19, cls.dim).to(device)
    weights = torch.randint(-3, 4, (3, 20, 19), device=device).double()
    check(cls, batch, weights, [one.to_bool() for one in shattering.labelings(cls, batch)])


def test_chunks_change_nothing(monkeypatch):
    batch, weights = SHAPES["grid"](3, 12, 2), torch.randint(-3, 4, (3, 4, 12)).double()
    classes = H.Boxes(2), H.Halfspaces(2), H.Balls(2), H.Halfspaces(2, homogeneous=True)
    listed = [[one.to_bool() for one in shattering.labelings(cls, batch)] for cls in classes]
    monkeypatch.setattr("torchlt._core.memory.working_bytes", lambda device: 9000)
    for cls, rows in zip(classes, listed, strict=True):
        check(cls, batch, weights, rows)


@pytest.mark.parametrize("shape", ["rounded grid", "line", "circle"])
@pytest.mark.parametrize("cls", [H.Halfspaces(2), H.Balls(2)], ids=repr)
def test_labelings_that_only_one_thin_cell_gives(cls, shape):
    signs = torch.cartesian_prod(*[torch.tensor([-1.0, 1.0], dtype=torch.float64)] * 4)
    batch = SHAPES[shape](60, 4, 2)
    batch[0, :3] = torch.tensor([[-0.1, -0.2], [0.2, -0.1], [0.5, 0.0]], dtype=torch.float64)
    check(cls, batch, signs.expand(60, -1, -1), [one.to_bool() for one in shattering.labelings(cls, batch)])
