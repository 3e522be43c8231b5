"""Train several hundred small networks on handwritten digits, and show training and true error closing."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import nn

from torchlt import learners, losses, plot, problems, risk
from torchlt._core.inputs import as_device, as_integer

SIZES = (16, 32, 64, 128, 256, 512, 1024)
TITLE = "A 64-32-1 network tells digits 0–4 from 5–9"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m torchlt", description=__doc__)
    parser.add_argument("--device", help="cpu, cuda or cuda:<index> (default: CUDA if there is a card)")
    parser.add_argument("--trials", type=int, default=50, help="networks at each sample size (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="fixes the samples and weights (default: %(default)s)")
    parser.add_argument("--out", type=Path, default="risk_gap.png", help="the figure's file (default: %(default)s)")
    args = parser.parse_args(argv)

    figure = Figure(figsize=(7, 4.2), layout="constrained")
    try:
        device = as_device(args.device)
        trials, seed = as_integer(args.trials, "--trials"), as_integer(args.seed, "--seed", 0)
        formats = figure.canvas.get_supported_filetypes()
        if args.out.suffix[1:].lower() not in formats or args.out.is_dir():
            raise ValueError(f"--out must name a file that ends in one of {', '.join(formats)}; got {args.out}")
        args.out.parent.mkdir(parents=True, exist_ok=True)
    except (ValueError, OSError) as error:
        parser.error(str(error))

    pixels, digits = load_digits(return_X_y=True)
    learner = learners.GradientDescent(
        lambda: nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 1)), losses.BCEWithLogitsLoss(), steps=100
    )
    print(f"{TITLE}: error rates of {trials * len(SIZES):,} networks, trained on {device}", flush=True)
    result = risk.risk_gap(
        learner,
        problems.Holdout(pixels / 16, digits >= 5),
        losses.ZeroOneLoss(threshold=0.0),
        sizes=SIZES,
        trials=trials,
        seed=seed,
        device=device,
    )
    print(result)
    ax = plot.risk_gap(result, ax=figure.subplots(), title=TITLE)
    ax.set_ylabel("error rate")
    ax.spines[["top", "right"]].set_visible(False)
    figure.savefig(args.out, dpi=130)
    print(f"Wrote {args.out}")


if __name__ == "__main__":
    main()
