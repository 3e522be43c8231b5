"""The experiment on how far training error falls short of true error."""

import torch
from torch import Tensor

from torchlt._core.inputs import Device, TensorLike, as_integer
from torchlt._core.random import seeded
from torchlt._core.ranks import Group, collective
from torchlt._core.results import RunningMean
from torchlt._core.storage import Location
from torchlt._ensemble import sharing_rehearsals
from torchlt._evaluation.predictors import Predictors
from torchlt._evaluation.scorer import Scorer
from torchlt._evaluation.traits import Loss
from torchlt._trials import Block, Columns, Runner, as_sizes
from torchlt.learners import Learner
from torchlt.learners.internal import Failures, paired
from torchlt.problems import Problem, Sample
from torchlt.problems.internal import losses_in_chunks
from torchlt.risk._experiments.fits import check_learner, draw_and_fit, trial_bytes
from torchlt.risk._experiments.gap_result import RiskGap
from torchlt.risk._experiments.identity import BY_TRIAL, describe
from torchlt.risk._experiments.samples import Samples
from torchlt.risk._measure.true import check_problem


@collective
@sharing_rehearsals()
def risk_gap(
    learner: Learner,
    problem: Problem,
    loss: Loss,
    *,
    sizes: TensorLike,
    trials: int,
    seed: int = 0,
    device: Device = None,
    group: Group = None,
    checkpoint: Location | None = None,
    draws: int | None = None,
    progress: bool = True,
) -> RiskGap:
    """Fit ``trials`` fresh samples of each size, and measure each fit's risk on its sample and on new data.

    Where true risk needs Monte Carlo it uses ``draws`` examples: by default ten times the size, and 10,000 or more.

    >>> from torchlt import learners, losses, problems
    >>> problem = problems.LinearGaussian(torch.ones(10), noise_std=1.0)
    >>> learner = learners.LeastSquares(intercept=False)
    >>> result = risk_gap(learner, problem, losses.MSELoss(), sizes=[30], trials=4000)
    >>> round(float(result.mean("empirical")), 1), round(float(result.mean("true")), 1)
    (0.7, 1.5)
    """
    check_problem(problem)
    check_learner(learner)
    scorer, sizes = Scorer(loss), as_sizes(sizes)
    draws = None if draws is None else as_integer(draws, "draws", 2)
    failures = Failures()
    learner, problem = paired(learner, problem, scorer.loss, failures)
    runner = Runner(
        sizes,
        trials,
        seed=seed,
        device=device,
        group=group,
        checkpoint=checkpoint,
        progress=progress,
        describe=lambda: describe("risk_gap", problem, scorer, draws=draws, conditional=problem.conditional) | BY_TRIAL,
        made_of={"learner": learner, "problem": problem, "loss": loss},
    )
    place = runner.device
    for size in sizes:
        problem.check_size(size)
    samples = Samples(problem, place)

    def run_block(block: Block) -> Columns:
        sample, predictors = draw_and_fit(learner, samples, scorer, block)
        with torch.no_grad(), seeded(block.seed("judge"), place):
            empirical = _empirical_risks(predictors, scorer, sample)
            risks = problem.risks(predictors, scorer, draws or max(10_000, 10 * block.size), place, sample)
        true = risks.estimate.value
        if predictors.diverged is not None:
            empirical, true = (values.masked_fill(predictors.diverged, torch.nan) for values in (empirical, true))
        # How much each trial's error has in common with those before it in the block, in both orders.
        shared = 2 * risks.shared_variance * torch.arange(len(true), device=place)
        return {"empirical": empirical, "true": true, "shared": shared}

    table = runner.table(run_block, lambda size: trial_bytes(learner, samples, size, place))
    failures.report(int(table["true"].isnan().sum()), table["true"].numel())
    shared = table["shared"].sum(1) / runner.trials**2
    return RiskGap(sizes, table["empirical"], table["true"], shared, problem.conditional)


def _empirical_risks(predictors: Predictors, scorer: Scorer, sample: Sample) -> Tensor:
    mean = RunningMean()
    for _, values, masses in losses_in_chunks(predictors, scorer, sample.x, sample.y, shared=False):
        mean.add(values, masses)
    return mean.estimate().value
