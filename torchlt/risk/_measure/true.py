"""A model's expected loss on a problem."""

import torch

from torchlt._core.inputs import Device, as_device, as_integer
from torchlt._core.random import derive_seed, seeded
from torchlt._core.results import Estimate
from torchlt._evaluation.predictors import Feed, Model, Separate
from torchlt._evaluation.scorer import Loss, Scorer
from torchlt.problems import Problem


def check_problem(problem: Problem) -> None:
    if not isinstance(problem, Problem):
        raise TypeError(f"problem must be a Problem, such as Holdout(x, y), got {type(problem).__name__}")


def true_risk(
    model: Model, problem: Problem, loss: Loss, *, seed: int = 0, draws: int = 100_000, device: Device = None
) -> Estimate:
    """The expected loss on a new example, in eval mode: exact where the problem knows it, else from ``draws`` draws.

    Examples are drawn on ``device``: by default the model's, and the CPU for a plain callable.

    >>> from torchlt import losses, problems
    >>> model = torch.nn.Linear(2, 1, bias=False).requires_grad_(False)
    >>> model.weight[:] = torch.tensor([1.0, 0.0])
    >>> true_risk(model, problems.LinearGaussian([1.0, 2.0], noise_std=0.5), losses.MSELoss())
    Estimate(4.25 ± 0, n=0)
    """
    check_problem(problem)
    scorer, draws = Scorer(loss), as_integer(draws, "draws", 2)
    device = as_device(device or Feed(model).device or "cpu")
    with torch.no_grad(), seeded(derive_seed(as_integer(seed, "seed", 0), "true risk"), device):
        estimate = problem.risks(Separate([model]), scorer, draws, device, None).estimate
    return Estimate(estimate.value[0], estimate.stderr[0], estimate.n)
