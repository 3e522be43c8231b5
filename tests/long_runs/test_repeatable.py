"""On a card some sums come in an order that varies. Long runs may use them only where the order cannot matter."""

import pytest
import torch
from torch import distributions as D
from torch.utils._python_dispatch import TorchDispatchMode

from torchlt import hypotheses as H
from torchlt import learners, losses, problems, risk
from torchlt.risk._experiments.suprema.line import _running_sums_

UNIT = D.Uniform(0.0, 1.0)
NOISY = problems.Concept(H.IntervalUnion([(0.2, 0.6)]), UNIT, 0.2)
BOX = problems.Concept(H.Box([0.2, 0.2], [0.7, 0.8]), D.Uniform(torch.zeros(2), 1.0), 0.1)
TERMS_AT = {"cumsum": 0, "scatter_add": 3, "index_add": 3, "scatter_reduce": 3, "index_put": 2, "put": 2}


class UnorderedSums(TorchDispatchMode):
    """Records the terms of each sum that a card may take in any order, as it does the running sums of a lone row."""

    def __init__(self):
        super().__init__()
        self.terms = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__.rstrip("_")
        if name in TERMS_AT and is_unordered(name, args):
            self.terms.append(args[TERMS_AT[name]].clone())
        return func(*args, **(kwargs or {}))


def is_unordered(name, args):
    if name == "scatter_reduce":
        return args[4] not in ("amin", "amax")
    return name in ("cumsum", "scatter_add", "index_add") or (len(args) > 3 and args[3])


def population(dim):
    return problems.Population(torch.randint(4, (12, dim)), torch.randint(2, (12,)))


def uniform_gap(members, problem, device):
    risk.uniform_gap(members, problem, sizes=[9], trials=3, erm=True, device=device)


def bootstrap(device):
    problem = problems.Population(torch.randn(40, 2), torch.randn(40))
    risk.bias_variance(learners.LeastSquares(), problem, losses.MSELoss(), size=40, trials=10, device=device)


RUNS = {
    "intervals": lambda device: uniform_gap(H.Intervals(2), NOISY, device),
    "rectangles": lambda device: uniform_gap(H.Boxes(2), BOX, device),
    "halfplanes": lambda device: uniform_gap(H.Halfspaces(2), population(2), device),
    "discs": lambda device: uniform_gap(H.Balls(2), population(2), device),
    "erm": lambda device: risk.risk_gap(
        learners.ERM(H.Intervals()), NOISY, losses.ZeroOneLoss(), sizes=[9], trials=3, device=device
    ),
    "rademacher": lambda device: risk.rademacher_complexity(H.Halfspaces(2), torch.randn(9, 2, device=device), draws=3),
    "bootstrap": bootstrap,
}


@pytest.mark.parametrize("run", RUNS.values(), ids=RUNS)
def test_sums_in_any_order_are_of_whole_numbers(run, device):
    with UnorderedSums() as sums:
        run(device)
    assert sums.terms and not any(terms.double().frac().any() for terms in sums.terms)


def test_a_lone_row_of_fractions_is_summed_as_one_of_two(device):
    with UnorderedSums() as sums:
        _running_sums_(torch.empty(1, 100, device="meta"))
    assert [len(terms) for terms in sums.terms] == [2]
    terms = torch.rand(1, 100, dtype=torch.float64, device=device)
    torch.testing.assert_close(terms.cumsum(1), _running_sums_(terms))
