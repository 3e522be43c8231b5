"""Calls that launch each kernel, for `compiler`. No kernel runs there, so only shapes and dtypes matter."""

from unittest import mock

import torch

from tests.losses.cases import CASES
from torchlt import losses
from torchlt._core import fusion
from torchlt._geometry.arrangement import general, integers
from torchlt._geometry.points import Points
from torchlt.hypotheses._boxes import _TightBoxes


def elementwise_loss(name, shape, dtype, reduction="mean", backward=False):
    case = CASES[name]
    with mock.patch("torchlt.losses._regression._suits_torch", return_value=False):
        loss = case.ours(*case.inputs(shape, dtype=dtype), reduction)
    if backward:
        loss.backward(torch.ones_like(loss))


def forward_loss(function, count, dtype, device="cpu"):
    """The launch that gives a mean and the prediction's gradient."""
    prediction = torch.empty(count, dtype=dtype, device=device, requires_grad=True)
    with mock.patch.object(fusion, "DEVICE_TYPES", {device}):
        getattr(losses, function)(prediction, prediction.detach())


def cross_entropy(shape, dtype, soft=False, weighted=False, backward=False, **options):
    scores = torch.empty(shape, dtype=dtype, requires_grad=True)
    target = scores.detach() if soft else torch.zeros(shape[:1] + shape[2:], dtype=torch.int64)
    weight = torch.ones(shape[1]) if weighted else None
    loss = losses.cross_entropy(scores, target, weight, **options)
    if backward:
        loss.sum().backward()


def covariance(order, dtype):
    from torchlt.gp._kernels.stationary_fused import profile_between

    points = torch.empty(64, 8, dtype=dtype)
    profile_between(points, points, order, with_slope=order > 0)


def patterns_in_general_position(dim, anchored, sizes):
    for n in sizes:
        sides, _ = general.sides(torch.empty(2, n, dim, dtype=torch.float64))
        general.patterns(sides, n, dim, anchored)


def parallel_classes():
    for keys in (1, 7):
        integers.class_leaders(torch.empty(3, keys, 20, dtype=torch.float64))


def box_faces():
    boxes = _TightBoxes(Points(torch.rand(2, 16, 2, dtype=torch.float64)))
    boxes.branches(boxes.roots, 0)
    boxes.branches(boxes.roots._replace(faces=torch.ones(4, 3, 1, dtype=torch.int64)), 3)


def interval_scan():
    from torchlt.risk._experiments.suprema.line_fused import extremes

    for size, pieces in [(5, []), (1000, [(0.2, 0.6)])]:
        points = torch.empty(2, size, dtype=torch.float64)
        extremes(points, points, 1.0, pieces)


def splitting_columns(rows, columns):
    from torchlt.shattering import _matrix_search_fused

    words = torch.empty(columns, rows // 64, dtype=torch.int64)
    chosen = torch.zeros(1, 5, dtype=torch.int64)
    _matrix_search_fused.splitting_columns(words, words[0], chosen, torch.empty(1, columns, dtype=torch.bool), 1)
