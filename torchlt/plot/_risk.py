"""Pictures of experiments on risk."""

import torch
from matplotlib.axes import Axes

from torchlt.plot._axes import BLUE, GREY, ORANGE, prepare, require_result, size_axis
from torchlt.risk import RiskGap


def risk_gap(result: RiskGap, *, ax: Axes | None = None, title: str | None = None) -> Axes:
    """Draw the median true and empirical risk against sample size, with the middle 80% of trials as bands.

    Medians, since a mean may not exist: least squares has none near the interpolation point.
    """
    require_result(result, RiskGap, "risk_gap")
    ax = prepare(ax, title)
    order = torch.tensor(result.sizes, device="cpu").argsort()
    sizes = sorted(result.sizes)
    for name, colour in (("true", ORANGE), ("empirical", BLUE)):
        low, median, high = result.quantile([0.1, 0.5, 0.9], name).cpu()[:, order].numpy()
        ax.plot(sizes, median, "o-", color=colour, markersize=4, label=f"{name} risk")
        ax.fill_between(sizes, low, high, color=colour, alpha=0.2, linewidth=0)
    for size, count in zip(result.sizes, result.diverged.sum(1).tolist(), strict=True):
        if count:
            place = {"transform": ax.get_xaxis_transform(), "ha": "center", "va": "top", "rotation": 90}
            ax.text(size, 0.99, f"{count} diverged", color=GREY, fontsize="small", **place)  # type: ignore[arg-type]
            ax.update_datalim([(size, 0)], updatey=False)
    size_axis(ax, sizes)
    true = result.median("true").cpu()
    true = true[true.isfinite()]
    if len(true) and 0 < 30 * true.min() < true.max():
        # An interpolating fit has an empirical risk of 0, which a plain logarithmic axis would lose.
        ax.set_yscale("symlog", linthresh=10 ** true.min().log10().floor().item())
        ax.set_ylim(bottom=min(0, result.empirical.nan_to_num(0.0).min().item()))
    ax.set_ylabel("risk")
    count = result.trials if result.missing is None else f"up to {result.trials}"
    ax.legend(title=f"median and 10–90% of {count} trials", frameon=False, alignment="left")
    return ax
