"""Pictures of the uniform gap, of bias and variance, and of an estimator's guesses."""

import torch
from matplotlib.axes import Axes

from torchlt._core.arguments import as_confidence
from torchlt.plot._axes import BLUE, GREY, ORANGE, PALETTE, prepare, require_result, size_axis
from torchlt.risk import BiasVariance, EstimatorRisk, UniformGap


def uniform_gap(
    result: UniformGap, *, delta: float = 0.05, excess: bool = False, ax: Axes | None = None, title: str | None = None
) -> Axes:
    """Draw the gap's 1 − δ quantile beside each bound on it.

    With ``excess=True``, draw each trial's excess risk of ERM against twice its gap, which it cannot pass.
    """
    require_result(result, UniformGap, "uniform_gap")
    level = 1 - as_confidence(delta).item()
    if excess:
        return _excess(result, ax, title)
    ax = prepare(ax, title)
    order, sizes = torch.tensor(result.sizes, device="cpu").argsort(), sorted(result.sizes)
    for (name, bound), colour in zip(result.bounds(delta).items(), PALETTE[1:], strict=False):
        ax.plot(sizes, bound[order], ".--", color=colour, label=name)
    # The band is two standard errors of the quantile's rank.
    spread = 2 * (level * (1 - level) / result.trials) ** 0.5
    low, middle, high = result.quantile([max(0, level - spread), level, min(1, level + spread)]).cpu()[:, order].numpy()
    ax.plot(sizes, middle, "o-", color=BLUE, markersize=4, label=f"measured, {100 * level:g}% quantile")
    ax.fill_between(sizes, low, high, color=BLUE, alpha=0.2, linewidth=0)
    size_axis(ax, sizes)
    ax.set(yscale="log" if (low > 0).all() else "linear", ylabel="largest gap over the class")
    ax.legend(frameon=False)
    return ax


def _excess(result: UniformGap, ax: Axes | None, title: str | None) -> Axes:
    if result.excess is None:
        raise ValueError("this result has no excess risk; call risk.uniform_gap with erm=True")
    ax = prepare(ax, title)
    for size, gap, excess in zip(result.sizes, result.gap.cpu(), result.excess.cpu(), strict=True):
        ax.plot(2 * gap[:2000], excess[:2000], ".", markersize=3, alpha=0.5, label=f"n = {size:,}")
    ax.axline((0, 0), slope=1, color=GREY, linestyle="--", label="the guarantee")
    ax.set(xlabel="twice the largest gap", ylabel="excess risk of ERM")
    ax.legend(frameon=False, markerscale=3)
    return ax


def bias_variance(
    result: BiasVariance, *, xlabel: str = "value", ax: Axes | None = None, title: str | None = None
) -> Axes:
    """Draw risk and its terms with two standard errors: as curves over a sweep's values, or else as bars."""
    require_result(result, BiasVariance, "bias_variance or risk.bias_variance_sweep")
    ax, colours = prepare(ax, title), ("black", BLUE, ORANGE, GREY)
    terms = {name: (term.value.cpu(), 2 * term.stderr.cpu()) for name, term in result.terms().items()}
    ax.set_ylabel("risk")
    if result.values is None:
        heights, errors = (torch.stack(column).numpy() for column in zip(*terms.values(), strict=True))
        ax.bar(list(terms), heights, yerr=errors, color=colours[: len(terms)], ecolor=GREY)
        return ax
    if any(isinstance(value, str) or abs(value) == torch.inf for value in result.values):
        x = torch.arange(len(result.values), device="cpu")
        ax.set_xticks(x.tolist(), result.labels(), parse_math=False)
    else:
        x = torch.tensor(result.values, dtype=torch.float64, device="cpu")
        ax.set_xscale("log" if 0 < 100 * x.min() <= x.max() else "linear")
    order = x.argsort()
    for (name, (value, error)), colour in zip(terms.items(), colours, strict=False):
        ax.plot(x[order], value[order], "o-", color=colour, markersize=4, label=name)
        ax.fill_between(x[order], (value - error)[order], (value + error)[order], color=colour, alpha=0.2, linewidth=0)
    risks = result.risk.value[result.risk.value.isfinite()]
    if len(risks) and 0 < 30 * risks.min() < risks.max():
        ax.set_yscale("symlog", linthresh=10 ** risks.min().log10().floor().item())
        ax.set_ylim(bottom=0)
    ax.set_xlabel(xlabel, parse_math=False)
    ax.legend(frameon=False)
    return ax


def estimator_risk(result: EstimatorRisk, *, entry: int = 0, ax: Axes | None = None, title: str | None = None) -> Axes:
    """Draw a histogram of the guesses, or of one ``entry`` of them, with their mean and the truth."""
    require_result(result, EstimatorRisk, "estimator_risk")
    guesses = result.guesses.reshape(len(result.guesses), -1)[:, entry].cpu()
    ax = prepare(ax, title)
    ax.hist(guesses[guesses.isfinite()].numpy(), bins=50, color=BLUE, alpha=0.5)
    ax.axvline(result.truth.flatten()[entry].item(), color=ORANGE, label="truth")
    ax.axvline(guesses.mean().item(), color=BLUE, linestyle="--", label="mean guess")
    ax.set(xlabel="guess", ylabel="trials")
    ax.legend(frameon=False)
    return ax
