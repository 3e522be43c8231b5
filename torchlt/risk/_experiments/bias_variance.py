"""The experiment that splits a learner's risk into bias, variance and noise."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchlt._core.inputs import Device, as_integer
from torchlt._core.memory import chunk_length, require_memory
from torchlt._core.random import derive_seed, seeded
from torchlt._core.ranks import Group, collective
from torchlt._core.results import Estimate, format_table
from torchlt._core.storage import Location, Storable
from torchlt._ensemble import sharing_rehearsals
from torchlt._evaluation.predictors import Predictors
from torchlt._evaluation.scorer import Scorer
from torchlt._evaluation.traits import Loss
from torchlt._trials import Block, Columns, Runner
from torchlt.learners import Learner
from torchlt.learners.internal import Bootstrap, Failures, paired
from torchlt.problems import Population, Problem
from torchlt.risk._experiments.decompositions import Decomposition, decomposition
from torchlt.risk._experiments.fits import check_learner, draw_and_fit, trial_bytes
from torchlt.risk._experiments.identity import BY_TRIAL, describe
from torchlt.risk._experiments.samples import Samples
from torchlt.risk._measure.true import check_problem

_GROUPS = 25  # of trials, for the jackknife: trial i is in group i % 25


@dataclass(frozen=True, eq=False, repr=False)
class BiasVariance(Storable):
    """Terms that add up to ``risk``. Where the problem does not know its noise, ``noise_term`` is ``None`` and the
    bias term includes it. After a sweep each has an entry for each of ``values``."""

    risk: Estimate
    bias_term: Estimate
    variance_term: Estimate
    noise_term: Estimate | None
    diverged: Tensor
    """How many fits failed. One is enough to make the terms NaN."""
    values: tuple[float | str, ...] | None = None

    def terms(self) -> dict[str, Estimate]:
        """The risk and its terms, under the names that tables and plots use."""
        bias = "bias + noise" if self.noise_term is None else "bias"
        named = {"risk": self.risk, bias: self.bias_term, "variance": self.variance_term, "noise": self.noise_term}
        return {name: term for name, term in named.items() if term is not None}

    def labels(self) -> list[str]:
        """A sweep's values as short text."""
        return [f"{value:.6g}" if isinstance(value, float) else str(value) for value in self.values or ()]

    def to_frame(self) -> Any:
        """A pandas DataFrame with each term and its standard error. It needs pandas."""
        import pandas

        columns: dict[str, Any] = {} if self.values is None else {"value": self.values}
        for name, term in self.terms().items():
            columns |= {name: term.value.reshape(-1).tolist(), f"{name} stderr": term.stderr.reshape(-1).tolist()}
        return pandas.DataFrame(columns)

    def __repr__(self) -> str:
        columns: dict[str, Any] = {} if self.values is None else {"value": self.labels()}
        columns |= {name: term.formatted() for name, term in self.terms().items()}
        if self.diverged.any():
            columns["diverged"] = self.diverged.reshape(-1).tolist()
        note = " An infinite risk comes from a fit that rules out a label that occurs." * bool(
            self.risk.value.isinf().any()
        )
        return f"{format_table(columns)}\nMean ± standard error over {self.risk.n} trials.{note}"


@collective
@sharing_rehearsals()
def bias_variance(
    learner: Learner,
    problem: Problem,
    loss: Loss,
    *,
    size: int,
    trials: int,
    draws: int = 10_000,
    seed: int = 0,
    device: Device = None,
    group: Group = None,
    checkpoint: Location | None = None,
    progress: bool = True,
) -> BiasVariance:
    """Split the expected true risk of a fit to ``size`` examples, under squared, zero-one or log loss.

    All trials are judged on one set of test inputs: a Population's rows, or else ``draws`` draws.

    >>> from torchlt import learners, losses, problems
    >>> problem, learner = problems.LinearGaussian(torch.ones(10), 1.0), learners.LeastSquares(intercept=False)
    >>> result = bias_variance(learner, problem, losses.MSELoss(), size=30, trials=1000)
    >>> [abs(round(float(term), 1)) for term in (result.bias_term, result.variance_term, result.noise_term)]
    [0.0, 0.5, 1.0]
    """
    check_problem(problem)
    check_learner(learner)
    if problem.conditional:
        raise ValueError(
            f"a {type(problem).__name__}'s samples overlap without replacement, which understates variance; "
            "use Population(x, y)"
        )
    scorer, size, draws = Scorer(loss), as_integer(size, "size"), as_integer(draws, "draws", 2)
    problem.check_size(size)
    failures = Failures()
    learner, problem = paired(learner, problem, scorer.loss, failures)
    runner = Runner(
        [size],
        as_integer(trials, "trials", 3),
        seed=seed,
        device=device,
        group=group,
        checkpoint=checkpoint,
        progress=progress,
        describe=lambda: describe("bias_variance", problem, scorer, draws=draws) | BY_TRIAL,
        made_of={"learner": learner, "problem": problem, "loss": loss},
    )
    place, exact = runner.device, isinstance(problem, Population)
    samples = Samples(problem, place)
    if not exact:
        require_memory(samples.sample_bytes(1) * draws + 32 * _GROUPS * draws, place, f"draws={draws:,}")
    with torch.no_grad(), seeded(derive_seed(runner.seed, "test points"), place):
        x, y = (
            problem.on(place) if isinstance(problem, Population) else (z[0] for z in problem.draw(1, draws, place)[:2])
        )
        scorer.check_target(y)
        parts = decomposition(scorer, y, problem.truth(x))
        bootstrap = cache(partial(Bootstrap.if_faster, learner, problem, device=place))  # a folder may hold other sizes
        counted = bootstrap(size)

    def run_block(block: Block) -> Columns:
        if (fast := bootstrap(block.size)) is not None:
            with torch.no_grad():
                return _sums_by_group(fast.fit(samples.rows(block, block.kept)), parts, x, block.kept)
        _, predictors = draw_and_fit(learner, samples, scorer, block)
        with torch.no_grad(), seeded(block.seed("judge"), place):
            return _sums_by_group(predictors, parts, x, block.kept)

    if counted is None:
        blocks = runner.blocks(run_block, lambda size: trial_bytes(learner, samples, size, place))
    else:  # these fits are so small that on a card only the number of blocks counts
        blocks = runner.blocks(run_block, lambda _: counted.trial_bytes, 10_000 if place.type == "cuda" else 1000)
    total = GroupSums(runner.trials)
    for block, columns in blocks:
        total.add(block, columns)
    failures.report(int(total.columns["diverged"]), runner.trials)
    risk, bias, variance, noise = _estimates(parts, total.columns["sums"], runner.trials, exact)
    return BiasVariance(risk, bias, variance, noise if parts.knows_noise else None, total.columns["diverged"])


class GroupSums:
    """The blocks' "sums" for each group of trials, and their counts of "diverged" fits, added up in ``columns``."""

    def __init__(self, trials: int) -> None:
        self.groups = min(_GROUPS, trials)
        self.columns: Columns = {}

    def add(self, block: Block, columns: Columns) -> None:
        sums, diverged = columns["sums"], columns["diverged"]
        if not self.columns:
            self.columns = {
                "sums": sums.new_zeros(self.groups, *sums.shape[1:]),
                "diverged": torch.zeros_like(diverged),
            }
        groups = (block.first + torch.arange(len(sums), device=sums.device)) % _GROUPS
        self.columns["sums"][groups] += sums
        self.columns["diverged"] += diverged


def _sums_by_group(predictors: Predictors, parts: Decomposition, x: Tensor, kept: int) -> Columns:
    """Sum the statistics of trials i, i + 25, … of a block at each test point."""
    whole, sums, first, width = kept // _GROUPS * _GROUPS, None, 0, 16
    failed = torch.zeros(kept, dtype=torch.bool, device=x.device)
    while first < len(x):
        length = min(2**14, chunk_length(len(predictors) * (predictors.example_bytes + 24 * width), x.device))
        rows = slice(first, first + length)
        values = parts.statistics(predictors.on_shared(x[rows].clone())[:kept], rows)
        if sums is None:
            width = values[0, 0].numel()
            require_memory(32 * _GROUPS * len(x) * width, x.device, f"the sums for {len(x):,} test points")
            sums = x.new_zeros(min(kept, _GROUPS), len(x), *values.shape[2:], dtype=torch.float64)
        if whole:
            sums[:, rows] = values[:whole].unflatten(0, (-1, _GROUPS)).sum(0)
        sums[: kept - whole, rows] += values[whole:]
        if sums[:, rows].sum().isnan():
            failed = failed | values.isnan().flatten(1).any(1)
        first = rows.stop
    assert sums is not None
    if predictors.diverged is not None:  # read last, since a trial may fail as it predicts
        failed = failed | predictors.diverged[:kept]
    return {"sums": sums.masked_fill_(failed.any(), torch.nan), "diverged": failed.sum()}


def _estimates(parts: Decomposition, sums: Tensor, trials: int, exact: bool) -> list[Estimate]:
    """Risk and its terms. The trials' share of the error comes from leaving out each group in turn, or half of them."""

    def at_points(total: Tensor, count: int) -> Tensor:
        terms = parts.terms(total / count, count).mean(-1)
        return torch.cat([terms.sum(0, keepdim=True), terms])

    groups, terms = len(sums), at_points(sums.sum(0), trials)
    if parts.smooth:
        kept = 1 - torch.eye(groups, device="cpu")
    else:
        kept = torch.rand(32, groups, generator=torch.Generator().manual_seed(0), device="cpu").argsort() >= groups // 2
    counts = [sum(len(range(group, trials, groups)) for group in range(groups) if row[group]) for row in kept.tolist()]
    kept = kept.to(sums)
    finite = sums.clamp(min=-1e300)  # a trial may rule a class out
    others = torch.stack(
        [at_points(torch.tensordot(row, finite, 1), count).mean(1) for row, count in zip(kept, counts, strict=True)]
    )
    variance = kept[0].sum() / (groups - kept[0].sum()) * others.var(0, correction=0)
    variance = variance + (0 if exact else terms.var(1) / terms.shape[1])
    return [Estimate(value, stderr, trials) for value, stderr in zip(terms.mean(1), variance.sqrt(), strict=True)]


@collective
def bias_variance_sweep(
    make_learner: Callable[[Any], Learner],
    values: Iterable[Any],
    problem: Problem,
    loss: Loss,
    *,
    checkpoint: Location | None = None,
    **settings: Any,
) -> BiasVariance:
    """`bias_variance` for ``make_learner(value)`` at each of ``values``, with the same settings and test inputs."""
    if not callable(make_learner):
        raise TypeError(f"make_learner must be a function from a value to a Learner, got {make_learner!r}")
    given = [value.item() if getattr(value, "ndim", None) == 0 else value for value in values]
    if not given:
        raise ValueError("values must hold at least one setting to try")
    folders = [None if checkpoint is None else Path(checkpoint, f"value{index}") for index in range(len(given))]
    results = [
        bias_variance(make_learner(value), problem, loss, checkpoint=folder, **settings)
        for value, folder in zip(given, folders, strict=True)
    ]
    risk, bias, variance, *noise = (
        Estimate(torch.stack([term.value for term in row]), torch.stack([term.stderr for term in row]), row[0].n)
        for row in zip(*(result.terms().values() for result in results), strict=True)
    )
    labels = tuple(value if isinstance(value, int | float) else str(value) for value in given)
    diverged = torch.stack([result.diverged for result in results])
    return BiasVariance(risk, bias, variance, noise[0] if noise else None, diverged, labels)
