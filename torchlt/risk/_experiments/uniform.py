"""The experiment on the largest gap over a whole class."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torchlt import bounds
from torchlt._core.arguments import as_confidence
from torchlt._core.inputs import Device, TensorLike
from torchlt._core.ranks import Group, collective
from torchlt._core.results import format_table
from torchlt._core.storage import Location
from torchlt._trials import Runner, as_sizes
from torchlt.hypotheses import Finite, HypothesisClass, Thresholds
from torchlt.problems import Population, Problem
from torchlt.risk._experiments.by_size import BySize
from torchlt.risk._experiments.identity import BY_TRIAL, describe, describe_class
from torchlt.risk._experiments.suprema import exact_method
from torchlt.risk._measure.true import check_problem
from torchlt.shattering.internal import check_exact_class


@dataclass(frozen=True, eq=False, repr=False)
class UniformGap(BySize):
    """sup |empirical − true| error over a class, of shape (len(sizes), trials). Summaries take "gap" or "excess"."""

    sizes: tuple[int, ...]
    gap: Tensor
    excess: Tensor | None
    """With ``erm=True``, the true error of an empirical minimiser less the least in the class."""
    dimension: int | None
    """A bound on the class's VC dimension, if it has one."""
    hypotheses: int | None
    """The size of a finite class."""
    is_cdf: bool
    """Whether the gap is that of a distribution function: thresholds, with one label throughout."""

    _QUANTITIES = ("gap", "excess")

    def bounds(self, delta: float = 0.05) -> dict[str, Tensor]:
        """What each bound that applies allows the gap's 1 − δ quantile to be, at each size.

        One-sided bounds get δ/2 for each side. The hypergeometric one depends on the error count, and is given at
        the widest of 33 even steps.
        """
        n, chance, found = torch.tensor(self.sizes, device="cpu"), as_confidence(delta), {}
        if self.dimension is not None:
            d, half = self.dimension, chance / 2
            errors = (n[:, None] * torch.linspace(0, 1, 33, dtype=torch.float64, device="cpu")).floor()
            found["VC, classical"] = bounds.vc(0, n, d, chance, form="classical")
            found["VC, Vapnik"] = bounds.vc(0, n, d, half, form="vapnik")
            found["Rademacher, Massart"] = bounds.rademacher(0.0, n, bounds.massart(n, bounds.log_sauer(n, d)), half)
            found["VC, hypergeometric"] = (bounds.vc(errors, n[:, None], d, half) - errors / n[:, None]).amax(1)
        if self.hypotheses is not None:
            found["finite class"] = bounds.finite_class(0, n, self.hypotheses, chance, form="hoeffding")
        if self.is_cdf:
            found["DKW"] = bounds.dkw(n, chance)
        return found

    def __repr__(self) -> str:
        columns = self._summary()
        columns |= {name: [f"{value:.4g}" for value in row.tolist()] for name, row in self.bounds().items()}
        return (
            f"{format_table(columns)}\nMean ± standard error over {self.trials} trials. Bounds are on the 95% quantile."
        )


@collective
def uniform_gap(
    hypothesis_class: HypothesisClass,
    problem: Problem,
    *,
    sizes: TensorLike,
    trials: int,
    erm: bool = False,
    seed: int = 0,
    device: Device = None,
    group: Group = None,
    checkpoint: Location | None = None,
    progress: bool = True,
) -> UniformGap:
    """In each trial, the exact largest difference between a member's error rate on the sample and its true one.

    It takes any class on a `Population`. On a `Concept` that is itself such a set, it takes thresholds and intervals
    under a continuous distribution with a cdf, and rectangles under a product of two. ``erm=True`` adds ``.excess``.

    >>> from torchlt import hypotheses, problems
    >>> nothing = problems.Concept(hypotheses.Threshold(math.inf), torch.distributions.Normal(0.0, 1.0))
    >>> result = uniform_gap(Thresholds(), nothing, sizes=[1000], trials=4000)
    >>> round(result.quantile(0.95).item(), 2), round(result.bounds()["VC, classical"].item(), 2)
    (0.04, 0.62)
    """
    cls, sizes = check_exact_class(hypothesis_class), as_sizes(sizes)
    check_problem(problem)
    version = BY_TRIAL if isinstance(problem, Population) else {}
    runner = Runner(
        sizes,
        trials,
        seed=seed,
        device=device,
        group=group,
        checkpoint=checkpoint,
        progress=progress,
        describe=lambda: describe("uniform_gap", problem, None, erm=bool(erm), members=describe_class(cls)) | version,
        made_of={"hypothesis_class": cls, "problem": problem},
    )
    method = exact_method(cls, problem, erm, runner.device)
    table = runner.table(method.run_block, method.trial_bytes, longest=10_000)
    dimension = cls.vc_bound().value
    return UniformGap(
        sizes,
        table["gap"],
        table.get("excess"),
        int(dimension) if dimension < math.inf else None,
        len(cls.distinct) if isinstance(cls, Finite) else None,
        type(cls) is Thresholds and method.one_label,
    )
