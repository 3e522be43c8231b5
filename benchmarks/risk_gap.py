"""whole experiments on a 64-32-1 network (128 digits, 200 Adam steps), and on least squares."""

import importlib.util
from functools import partial

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn

from benchmarks.harness import Scaled, at_least, compare, product_floor
from benchmarks.network_peers import Job, cold_jax, fused_loop, torch_func, warm_jax
from benchmarks.training_step import make_mlp
from torchlt import learners, losses, problems, risk

SIZE, STEPS, LOOPED = 128, 200, 20
JOB = Job(make_mlp, nn.BCEWithLogitsLoss(), (SIZE, 64))
LOOP = f"fused-Adam loop ({LOOPED} fits, scaled)"


def with_torchlt(x, y, trials, steps):
    learner = learners.GradientDescent(make_mlp, losses.BCEWithLogitsLoss(), steps=steps)
    problem, loss = problems.Holdout(x, y), losses.ZeroOneLoss(0.0)
    return risk.risk_gap(learner, problem, loss, sizes=[SIZE], trials=trials, device=x.device, progress=False).gap[0]


def with_peer(peer, x, y, trials, steps):
    rows = torch.rand(trials, len(x), device=x.device).argsort()[:, :SIZE]
    scores = peer(JOB, x[rows], y[rows, None], steps, x)[..., 0]
    wrong = ((scores > 0) != y).double()
    seen = wrong.gather(1, rows).sum(1)
    return (wrong.sum(1) - seen) / (len(y) - SIZE) - seen / SIZE


def least_squares_loop(size, width, trials):
    generator, results = np.random.default_rng(0), []
    for _ in range(trials):
        x = generator.standard_normal((size, width))
        y = x.sum(1) + generator.standard_normal(size)
        weight = np.linalg.lstsq(x, y)[0]
        results.append(1 + np.sum((weight - 1) ** 2) - np.mean((x @ weight - y) ** 2))
    return torch.tensor(results)


def same_mean(ours, theirs):
    error = (ours.var() / len(ours) + theirs.var().item() / len(theirs)).sqrt()
    assert (ours.mean() - theirs.mean().item()).abs() < 5 * error, (ours.mean(), theirs.mean())


def networks(device, trials, peers, steps=STEPS, rounds=3):
    pixels, digits = load_digits(return_X_y=True)
    x, y = (torch.tensor(values, dtype=torch.float32, device=device) for values in (pixels / 16, digits >= 5))
    loop = {LOOP: Scaled(partial(with_peer, fused_loop, x, y, LOOPED, steps), trials / LOOPED)}
    others = {name: partial(with_peer, peer, x, y, trials, steps) for name, peer in peers.items()}
    # The floor: the first layer's two matrix products, at the rate of one large product.
    floor = product_floor(trials * steps * 4 * SIZE * 64 * 32, device, torch.float32)
    ours = partial(with_torchlt, x, y, trials, steps)
    return compare(f"{trials:,} networks", device, ours, loop | others, same_mean, floor, rounds)


def loop_target(device, small):
    times = networks(device, 10, {}, steps=2, rounds=1) if small else networks(device, 1000, {})
    at_least("risk_gap on 1,000 networks", times[LOOP] / times["ours"], 300, "× a fused-Adam loop")


def run(device):
    peers = {"torch.func recipe": torch_func}
    if importlib.util.find_spec("jax"):
        peers |= {"JAX, first call": cold_jax, "JAX, warm": warm_jax}
    for trials in (3, 1000 if device.type == "cuda" else 200):
        networks(device, trials, peers)

    for size, width, count in ((30, 10, 10_000), (70, 100, 1000), (2000, 50, 200)):
        learner, problem = learners.LeastSquares(intercept=False), problems.LinearGaussian(torch.ones(width), 1.0)
        experiment = partial(
            risk.risk_gap, learner, problem, losses.MSELoss(), sizes=[size], trials=count, device=device
        )
        loop = {"NumPy loop": partial(least_squares_loop, size, width, count)}
        label = f"{count:,} least-squares fits, {size:,} × {width}"
        compare(label, device, lambda run=experiment: run().gap[0], loop, same_mean, rounds=3)
