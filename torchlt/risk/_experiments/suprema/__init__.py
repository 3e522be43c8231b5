"""The largest gap between empirical and true error over a class, where it can be found exactly.

A set's error is the share of positive labels, plus the signed mass that it holds: + for a negative label, − for a
positive one. The gap is thus a constant plus the set's weight under the difference of two signed measures.
"""

import torch

from torchlt.hypotheses import Balls, Boxes, HypothesisClass, Intervals, Thresholds
from torchlt.problems import Concept, Population, Problem
from torchlt.risk._experiments.suprema.concept import OnConcept
from torchlt.risk._experiments.suprema.line import OnLine
from torchlt.risk._experiments.suprema.plane import OnPlane
from torchlt.risk._experiments.suprema.population import OnPopulation

_WAY_ROUND = "draw many examples with problem.draw(1, rows, device), and pass Population(x[0], y[0])"


def exact_method(cls: HypothesisClass, problem: Problem, erm: bool, device: torch.device) -> OnPopulation | OnConcept:
    if isinstance(problem, Population):
        return OnPopulation(cls, problem, erm, device)
    if not isinstance(problem, Concept):
        rows = "use Population(x, y)" if problem.conditional else _WAY_ROUND
        raise ValueError(f"uniform_gap has no exact method on a {type(problem).__name__}; {rows}")
    if cls.dim not in (None, problem.dim):
        raise ValueError(f"{cls!r} has points of {cls.dim} coordinates, and the problem's inputs have {problem.dim}")
    on_line = type(cls) in (Thresholds, Intervals, Boxes, Balls) and cls.dim == 1
    if not on_line and not (type(cls) is Boxes and cls.dim == 2):
        why = f"uniform_gap is exact on a Concept for thresholds, intervals and rectangles, not for {cls!r}"
    elif problem.in_unit_cube is None:
        why = (
            "uniform_gap needs a concept that is a Threshold, IntervalUnion or Box, and continuous inputs with "
            f"independent coordinates and a cdf, got {problem.hypothesis!r} and {problem.inputs!r}"
        )
    else:
        return (OnLine if on_line else OnPlane)(cls, problem, erm, device)
    raise ValueError(f"{why}; {_WAY_ROUND}")
