"""Train many small CNNs on MNIST, with a cosine schedule, clipping and random shifts, and measure their risk gap.

The file is mnist.npz as Keras stores it, with x_train and y_train. The networks train on a card if there is one.
"""

import argparse

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from torchlt import learners, losses, problems, risk

SHIFT = 2


def make_model():
    return nn.Sequential(
        nn.Conv2d(1, 8, 3, padding=1),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Conv2d(8, 16, 3, padding=1),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(16 * 7 * 7, 10),
    )


def random_shifts(images):
    """Move each image by up to SHIFT pixels each way. Offsets stay tensors, so that all trials can run together."""
    padded = functional.pad(images, [SHIFT] * 4)
    down, right = torch.randint(2 * SHIFT + 1, (2, len(images), 1, 1, 1), device=images.device)
    pixels = torch.arange(28, device=images.device)
    rows = padded.gather(2, (down + pixels[:, None]).expand(-1, 1, 28, padded.shape[3]))
    return rows.gather(3, (right + pixels).expand_as(images))


def cosine(optimizer, steps):
    return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mnist", help="the path of mnist.npz")
    parser.add_argument("--trials", type=int, default=100 if torch.cuda.is_available() else 10)
    parser.add_argument("--sizes", type=int, nargs="+", default=[128, 512, 2048])
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--rows", type=int, default=12_000, help="how many images to train on and judge on")
    args = parser.parse_args()

    with np.load(args.mnist) as data:
        images = data["x_train"][: args.rows, None] / np.float32(255)
        digits = data["y_train"][: args.rows]
    learner = learners.GradientDescent(
        make_model,
        losses.CrossEntropyLoss(),
        epochs=args.epochs,
        batch_size=32,
        scheduler=cosine,
        clip_norm=1.0,
        augment=random_shifts,
    )
    problem = problems.Holdout(images, digits)
    print(risk.risk_gap(learner, problem, losses.ZeroOneLoss(), sizes=args.sizes, trials=args.trials))


if __name__ == "__main__":
    main()
