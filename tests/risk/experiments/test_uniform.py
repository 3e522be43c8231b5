import itertools
import math

import numpy as np
import pytest
import torch
from scipy import stats
from torch import distributions as D

from torchlt import hypotheses as H
from torchlt import losses, plot, problems, risk, shattering
from torchlt._trials import Block
from torchlt.risk._experiments.samples import Samples
from torchlt.risk._experiments.suprema import exact_method

CPU, UNIT = torch.device("cpu"), D.Uniform(0.0, 1.0)
NOTHING = problems.Concept(H.IntervalUnion([]), D.Exponential(2.0))


def kuiper_cdf(v, n):
    """Stephens's asymptotic form."""
    z, k = np.asarray(v)[..., None] * (n**0.5 + 0.155 + 0.24 / n**0.5), np.arange(1, 60)
    return 1 - 2 * ((4 * k**2 * z**2 - 1) * np.exp(-2 * k**2 * z**2)).sum(-1)


def test_gaps_follow_kolmogorov_and_kuiper(device):
    rays = risk.uniform_gap(H.Thresholds(), NOTHING, sizes=[1, 7, 1000], trials=4000, device=device)
    for n, gaps in zip(rays.sizes, rays.gap.cpu(), strict=True):
        assert stats.kstest(gaps, stats.kstwo(n).cdf).pvalue > 1e-3
    assert rays.quantile(0.95)[2].item() == pytest.approx(0.042777, rel=0.03)
    assert rays.bounds()["DKW"][2].item() == pytest.approx(0.042947, abs=1e-6)
    intervals = risk.uniform_gap(H.Intervals(), NOTHING, sizes=[300], trials=4000, device=device)
    assert stats.kstest(intervals.gap[0].cpu(), lambda v: kuiper_cdf(v, 300)).pvalue > 1e-3


def edges(values):
    return sorted({value + shift for value in values for shift in (-1e-11, 1e-11)})


def measured_gap(member, problem, u, signs):
    errors = (member(u) != (signs < 0)).double().mean().item()
    return abs(errors - float(risk.true_risk(member, problem, losses.ZeroOneLoss())))


@pytest.mark.parametrize(("k", "size"), [(None, 6), (1, 5), (2, 2)])
@pytest.mark.parametrize(("concept", "flip"), [(H.Threshold(0.3), 0.0), (H.IntervalUnion([(0.2, 0.6)]), 0.3)])
def test_on_the_line_against_every_member(k, size, concept, flip):
    problem = problems.Concept(concept, UNIT, flip)
    method = exact_method(H.Intervals(k) if k else H.Thresholds(), problem, False, CPU)
    points = method._points(2, size)
    signs = method._label(points)
    for u, sign, gap in zip(points, signs, method.gaps(points, signs, size), strict=True):
        ends = edges(u.tolist())
        members = [H.Threshold(at) for at in ends]
        if k:
            choices = (c for count in range(k + 1) for c in itertools.combinations(ends, 2 * count))
            members = [H.IntervalUnion(list(zip(c[::2], c[1::2], strict=True))) for c in choices]
        expected = max(measured_gap(member, problem, u[sign != 0], sign[sign != 0]) for member in members)
        assert gap.item() == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(("size", "trials"), [(1, 30), (9, 30), (2500, 2)])
@pytest.mark.parametrize("pieces", [[], [(0.2, 0.6), (0.7, 2)]])
def test_the_fused_scan_matches(size, trials, pieces, fused_device, monkeypatch):
    method = exact_method(H.Intervals(), problems.Concept(H.IntervalUnion(pieces), UNIT, 0.2), False, fused_device)
    u = method._points(trials, size)
    signs = method._label(u)
    fused = method.gaps(u, signs, size)
    monkeypatch.setattr("torchlt._core.fusion.DEVICE_TYPES", set())
    torch.testing.assert_close(fused, method.gaps(u, signs, size), rtol=0, atol=1e-14)


@pytest.mark.parametrize("flip", [0.0, 0.3])
def test_rectangles_against_every_member(flip):
    low, high = np.array([0.25, -1.0]), np.array([0.75, 0.625])
    problem = problems.Concept(H.Box(low, high), D.Uniform(torch.zeros(2), 1.0), flip)
    u = torch.rand(20, 6, 2, dtype=torch.float64)
    signs = torch.randint(2, (20, 6)).double() * 2 - 1
    found = exact_method(H.Boxes(2), problem, False, CPU).gaps(u, signs, 6)
    for points, positive, gap in zip(u.numpy(), signs.numpy() < 0, found, strict=True):
        sides = [
            np.array(list(itertools.combinations(edges([*points[:, i], 0, 1, max(0, low[i]), high[i]]), 2)))
            for i in (0, 1)
        ]
        holds = [(side[:, :1] <= points[:, i]) & (points[:, i] <= side[:, 1:]) for i, side in enumerate(sides)]
        errors = ((holds[0][:, None] & holds[1]) != positive).mean(-1)
        area = np.outer(*(np.diff(side.clip(0, 1)) for side in sides))
        common = np.outer(*(np.diff(side.clip(max(0, low[i]), high[i])) for i, side in enumerate(sides)))
        true = flip + (1 - 2 * flip) * (area + 0.5 * 0.625 - 2 * common)
        assert gap.item() == pytest.approx(abs(errors - true).max(), abs=1e-9)


@pytest.mark.parametrize("cls", [H.Intervals(2), H.Boxes(2), H.Balls(2), H.Halfspaces(3), H.ConvexPolygons()], ids=repr)
def test_on_a_population_against_the_labelings(cls):
    problem = problems.Population(torch.randint(4, (11, cls.dim)), torch.randint(2, (11,)))
    block = Block(size=7, trials=30, number=0, kept=30, experiment_seed=1)
    found = exact_method(cls, problem, True, CPU).run_block(block)
    wrong = (shattering.labelings(cls, problem.x).to_bool() != problem.y).double()
    gaps = wrong[:, Samples(problem, CPU).rows(block, 30)].mean(-1) - wrong.mean(1, keepdim=True)
    torch.testing.assert_close(found["gap"], gaps.abs().amax(0))
    assert (found["excess"] >= 0).all() and (found["excess"] <= 2 * found["gap"] + 1e-12).all()


@pytest.mark.parametrize(
    ("cls", "concept"),
    [(H.Thresholds(), H.IntervalUnion([(-1, 0.2), (0, 0.5), (1, 2)])), (H.Boxes(2), H.Box([-1, 0], [1, math.inf]))],
    ids=str,
)
def test_a_concept_is_the_limit_of_populations(cls, concept, device):
    problem = problems.Concept(concept, D.Normal(torch.zeros(cls.dim), 1.0), flip=0.2)
    exact = risk.uniform_gap(cls, problem, sizes=[6], trials=2000, erm=True, device=device)
    x, y, _ = problem.draw(1, 100 if cls.dim == 2 else 5000, CPU)
    rough = risk.uniform_gap(cls, problems.Population(x[0], y[0]), sizes=[6], trials=200, device=device)
    assert float(exact.mean()) == pytest.approx(float(rough.mean()), abs=0.03)
    assert (exact.excess <= 2 * exact.gap).all() and exact.excess.min() < 0.05


def test_every_bound_covers_and_more_trials_keep_the_first():
    matrix = torch.rand(40, 30) < 0.5
    problem = problems.Population(torch.arange(30), matrix[0])
    result = risk.uniform_gap(H.Finite(matrix), problem, sizes=[400, 30], trials=1000, erm=True)
    for delta in (0.5, 0.05):
        assert len(result.bounds(delta)) == 5
        assert all((result.quantile(1 - delta).cpu() <= bound).all() for bound in result.bounds(delta).values())
    assert risk.uniform_gap(H.Finite(matrix), problem, sizes=[30], trials=3).gap.equal(result.gap[1:, :3])
    assert len(plot.uniform_gap(result).lines) == 6 and len(plot.uniform_gap(result, excess=True).lines) == 3
    assert "finite class" in repr(result) and list(result.to_frame()) == ["size", "trial", "gap", "excess"]


@pytest.mark.parametrize(
    "inputs",
    [
        D.Weibull(1.0, 2.0),
        D.LogNormal(0.0, 1.0),
        D.Pareto(1.0, 1.0),
        D.TransformedDistribution(UNIT, D.AffineTransform(2.0, -3.0)),
        D.MixtureSameFamily(
            D.Categorical(torch.ones(2)), D.Uniform(torch.tensor([0.0, 2.0]), torch.tensor([1.0, 3.0]))
        ),
    ],
    ids=lambda inputs: type(inputs).__name__,
)
def test_exact_risk_with_ends_outside_the_support(inputs):
    problem, member = problems.Concept(H.IntervalUnion([(-5, 0.5), (1.5, 50)]), inputs, 0.1), H.Threshold(-0.7)
    exact = risk.true_risk(member, problem, losses.ZeroOneLoss())
    sampled = risk.true_risk(lambda x: member(x), problem, losses.ZeroOneLoss())
    assert exact.stderr == 0 and abs(float(exact) - float(sampled)) < 4 * sampled.stderr


@pytest.mark.parametrize(
    ("cls", "problem"),
    [
        (H.Intervals(), problems.Concept(H.Threshold(1), D.Poisson(2.0))),
        (H.Intervals(), problems.Concept(H.Threshold(1), D.StudentT(2.0))),
        (H.Intervals(), problems.Concept(lambda x: x[..., 0] > 0, UNIT)),
        (H.Boxes(2), problems.Concept(H.Box([0, 0], [1, 1]), D.MultivariateNormal(torch.zeros(2), torch.eye(2) + 1))),
        (H.Balls(2), problems.Concept(H.Box([0, 0], [1, 1]), D.Normal(torch.zeros(2), 1.0))),
        (H.Intervals(), problems.Holdout([0, 1, 2], [0, 1, 1])),
    ],
)
def test_a_pair_with_no_exact_method_is_refused(cls, problem):
    with pytest.raises(ValueError, match="Population"):
        risk.uniform_gap(cls, problem, sizes=[2], trials=2)
