import itertools
import math

import pytest
import torch

from torchlt import bounds, learners, losses, problems, risk, shattering
from torchlt import hypotheses as H


@pytest.mark.parametrize("cls", [H.Intervals(2), H.Halfspaces(2), H.Balls(2), H.Boxes(3), H.FiniteSets(2)], ids=repr)
def test_exact_and_sampled_against_the_definition(cls, device):
    points = torch.randint(5, (2, 9, cls.dim or 2), device=device)
    signs = torch.tensor(list(itertools.product([-1.0, 1.0], repeat=9)), dtype=torch.float64, device=device)
    expected = [
        (signs @ (2 * one.to_bool().double() - 1).T).amax(1).mean() / 9 for one in shattering.labelings(cls, points)
    ]
    exact, sampled = risk.rademacher_complexity(cls, points), risk.rademacher_complexity(cls, points, draws=600)
    torch.testing.assert_close(exact.value, torch.stack(expected))
    assert (exact.stderr == 0).all() and ((sampled.value - exact.value).abs() < 4 * sampled.stderr).all()
    assert risk.rademacher_complexity(cls, points[1].flip(0), draws=600).value == sampled.value[1]


def test_twenty_points_are_exact_and_more_are_sampled():
    assert float(risk.rademacher_complexity(H.FiniteSets(), range(20))) == 1
    large = risk.rademacher_complexity(H.Thresholds(), torch.rand(2000))
    # Twice the maximum of a random walk, less its end.
    assert large.n == 1000 and abs(float(large) - 2 * math.sqrt(2 / math.pi / 2000) + 1 / 2000) < 4 * large.stderr
    assert float(large) < bounds.massart(2000, math.log(2001))


def test_a_bound_pays_for_sampling_and_refuses_what_is_no_upper_estimate():
    points = torch.rand(200)
    sampled = risk.rademacher_complexity(H.Intervals(), points, draws=4)
    expected = float(sampled) + 3 * math.sqrt(math.log(60) / 400) + math.sqrt(2 * math.log(60) / 800)
    assert bounds.rademacher(0.0, 200, sampled, 0.05).item() == pytest.approx(expected)
    with pytest.raises(ValueError, match="200 points"):
        bounds.rademacher(0.0, 1000, sampled, 0.05)

    plane = torch.randn(6, 2)
    trained = risk.rademacher_complexity(H.Network(lambda: torch.nn.Linear(2, 1), 2, steps=60), plane, draws=50)
    assert 0.5 < float(trained) <= float(risk.rademacher_complexity(H.Halfspaces(2), plane, draws=50))
    with pytest.raises(ValueError, match="lower estimate"):
        bounds.rademacher(0.0, 6, trained, 0.05)


def test_the_bound_covers_erm():
    problem = problems.Concept(H.Threshold(0.5), torch.distributions.Uniform(0.0, 1.0), flip=0.3)
    result = risk.risk_gap(learners.ERM(H.Intervals(3)), problem, losses.ZeroOneLoss(), sizes=[300], trials=200)
    upper = bounds.rademacher(result.empirical, 300, risk.rademacher_complexity(H.Intervals(3), range(300)), 0.5)
    assert (result.true <= upper).all() and upper.max() < 1
