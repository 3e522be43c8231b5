"""Published counts, and sets that break floating-point methods."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linprog

from tests.shattering.test_contract import as_rows
from torchlt import hypotheses as H
from torchlt import shattering
from torchlt.shattering import count, growth_function, labelings, vc_dimension

PLANE, DISCS = H.Halfspaces(2), H.Balls(2)


def grid(side, dim=2):
    return torch.tensor(list(itertools.product(range(side), repeat=dim)), dtype=torch.float64)


def both_counts(cls, points):
    listed = labelings(cls, points)
    assert len(listed.words.unique(dim=0)) == len(listed) == count(cls, points)
    return len(listed)


def test_grids(device):
    assert [both_counts(PLANE, grid(m).to(device)) for m in range(1, 10)] == [
        2,
        14,
        58,
        174,
        402,
        838,
        1498,
        2566,
        4082,
    ]  # OEIS A114146
    assert [both_counts(H.Boxes(2), grid(m).to(device)) for m in (2, 3, 9)] == [
        1 + math.comb(m + 1, 2) ** 2 for m in (2, 3, 9)
    ]
    assert both_counts(PLANE, 0.1 * grid(5).to(device)) == 458


def test_threshold_functions(device):
    assert [both_counts(H.Halfspaces(k), grid(2, k).to(device)) for k in range(1, 6)] == [
        4,
        14,
        104,
        1882,
        94572,
    ]  # OEIS A000609


def test_points_that_look_collinear_modulo_a_prime():
    assert count(PLANE, [[0, 0], [1, 1], [2.0**-31, 2.0**-62]]) == 8


def test_nearly_collinear_triples(device):
    first = 0.5 + grid(32) * 2.0**-53
    triples = torch.stack([first, torch.full_like(first, 12), torch.full_like(first, 24)], 1).to(device)
    assert shattering.is_shattered(PLANE, triples).tolist() == (first[:, 0] != first[:, 1]).tolist()


def test_circles_and_lines():
    circle = [(x, y) for x in range(-5, 6) for y in range(-5, 6) if x * x + y * y == 25]
    assert both_counts(DISCS, circle) == both_counts(PLANE, circle) == 12 * 11 + 2
    assert [both_counts(H.ConvexPolygons(k), circle) for k in (2, 3, None)] == [1124, 2972, 4096]
    line = [(0.25 * t, 3 * t) for t in range(70)]
    assert [both_counts(cls, line) for cls in (PLANE, DISCS, H.ConvexPolygons())] == [140, 2486, 2486]


@pytest.mark.parametrize(
    ("cls", "n"),
    [
        (PLANE, 64),
        (PLANE, 70),
        (DISCS, 20),
        (H.Balls(1), 64),
        (H.Balls(1), 63),
        (H.Halfspaces(5), 12),
        (H.Halfspaces(3, True), 9),
    ],
)
def test_the_float_and_the_integer_method_agree(cls, n, device, monkeypatch):
    points = torch.randn(n, cls.dim, dtype=torch.float64, device=device)
    certified = as_rows(labelings(cls, points))
    monkeypatch.setattr("torchlt._geometry.arrangement.general.applies", lambda n, dim: False)
    assert as_rows(labelings(cls, points)) == certified and count(cls, points) == len(certified)


def test_against_linear_programmes():
    points = np.random.default_rng(0).integers(-2, 3, (8, 3))
    lifted = np.column_stack([points, np.ones(8)])
    rows = list(itertools.product([False, True], repeat=8))
    feasible = [
        linprog([0] * 4, np.where(row, -1, 1)[:, None] * lifted, -np.ones(8), bounds=(None, None)).success
        for row in rows
    ]
    assert as_rows(labelings(H.Halfspaces(3), points)) == list(itertools.compress(rows, feasible))


@given(
    points=st.lists(st.tuples(st.integers(-3, 3), st.integers(-3, 3)), min_size=4, max_size=12),
    scale=st.sampled_from([2**40 + 1, Fraction(1, 3), Fraction(1, 2**1200), 10**400]),
    shift=st.sampled_from([0, 2**70, Fraction(1, 7)]),
)
def test_exact_affine_maps_change_nothing(points, scale, shift):
    sheared = [(scale * (2 * x + y) + shift, scale * (x + y)) for x, y in points]
    turned = [(scale * (3 * x + 4 * y) + shift, scale * (4 * x - 3 * y)) for x, y in points]
    stretched = [(scale * x + shift, -y) for x, y in points]
    for cls, image in [(PLANE, sheared), (H.ConvexPolygons(), sheared), (DISCS, turned), (H.Boxes(2), stretched)]:
        assert as_rows(labelings(cls, image)) == as_rows(labelings(cls, points))


@pytest.mark.parametrize(
    ("cls", "dimension"),
    [
        (H.Thresholds(), 1),
        (H.Intervals(40), 80),
        (H.FiniteSets(0), 0),
        (H.Boxes(30), 60),
        (H.Halfspaces(100), 101),
        (H.Halfspaces(4, homogeneous=True), 4),
        (H.Balls(20), 21),
        (H.ConvexPolygons(9), 19),
        (H.Union(H.Intervals(), H.Intervals()), 4),
        (H.Union(H.Sine(), H.Intervals()), math.inf),
    ],
)
def test_vc_dimensions(cls, dimension, device):
    bounds = vc_dimension(cls, device=device)
    assert bounds.lower == bounds.upper == dimension and bounds.reason


def test_growth_functions(device):
    assert [growth_function(H.Boxes(2), n, device=device).upper for n in range(8)] == [1, 2, 4, 8, 16, 28, 49, 77]
    union = [growth_function(H.Union(H.FiniteSets(2), H.Intervals()), n, device=device) for n in range(6, 11)]
    assert [bounds.lower for bounds in union if bounds.exact] == [64, 123, 223, 381, 617]
    assert growth_function(H.Halfspaces(50), 200).lower == 2 * sum(math.comb(199, i) for i in range(51))
    assert growth_function(DISCS, 12).lower == count(DISCS, growth_function(DISCS, 12).witness) == 299
    searched = growth_function(H.Boxes(2), 10, device=device)
    assert 230 < searched.lower == count(H.Boxes(2), searched.witness) <= 256 < searched.upper


@given(rows=st.integers(1, 80), columns=st.integers(1, 8), density=st.sampled_from([0.2, 0.5]))
def test_matrices_against_brute_force(rows, columns, density, device):
    matrix = np.random.default_rng(rows).random((rows, columns)) < density
    sizes = range(columns + 1)
    growth = [
        max(len({tuple(row) for row in matrix[:, list(c)]}) for c in itertools.combinations(range(columns), n))
        for n in sizes
    ]
    bounds = vc_dimension(H.Finite(matrix), device=device)
    assert bounds.lower == bounds.upper == max(n for n in sizes if growth[n] == 2**n)
    assert growth_function(H.Finite(matrix), min(3, columns), device=device).upper == growth[min(3, columns)]


def test_a_random_matrix(device):
    cls = H.Finite(np.random.RandomState(0).rand(64, 32) < 0.5)
    bounds = vc_dimension(cls, device=device)
    assert (bounds.lower, bounds.upper, bounds.reason) == (5, 5, "exhaustive search") and count(
        cls, bounds.witness
    ) == 32


def test_a_time_limit_gives_the_bounds_reached():
    cls = H.Finite(np.random.RandomState(0).rand(4096, 128) < 0.5)
    bounds = vc_dimension(cls, time_limit=0.5)
    assert bounds.lower < bounds.upper == 12 and shattering.is_shattered(cls, bounds.witness)
    assert growth_function(H.Boxes(2), 15, time_limit=0).lower >= 37
    assert growth_function(H.Boxes(10), 30, time_limit=0.2).lower >= 256


def test_a_union_with_a_matrix_is_searched_to_the_end():
    cls = H.Union(H.Finite(torch.eye(4)), H.Finite(torch.eye(4)))
    assert (growth_function(cls, 4).upper, vc_dimension(cls).upper) == (10, 2)
