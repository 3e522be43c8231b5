"""each further Adam step of each network, when many are trained."""

import importlib.util
import statistics
from functools import partial
from itertools import pairwise

import torch
from torch import nn

from benchmarks import harness, risk_gap
from benchmarks.network_peers import RATE, Job, fused_loop, torch_func, warm_jax
from torchlt import learners

HEADER = ("network", "torchlt", "fused-Adam loop", "torch.func recipe", "warm JAX")
MSE, BCE, CROSS_ENTROPY = nn.MSELoss(), nn.BCEWithLogitsLoss(), nn.CrossEntropyLoss()
LOOPED = 2


def mlp(widths, *between):
    def make():
        layers = [nn.Linear(*widths[:2])]
        for width, following in pairwise(widths[1:]):
            layers += [kind(width) if kind in (nn.LayerNorm, nn.BatchNorm1d) else kind() for kind in between]
            layers.append(nn.Linear(width, following))
        return nn.Sequential(*layers)

    return make


def convnet(channels, features, *between):
    def make():
        layers = []
        for pair in pairwise(channels):
            layers += [nn.Conv2d(*pair, 3, padding=1), *(kind() for kind in between)]
        return nn.Sequential(*layers, nn.Flatten(), nn.Linear(features, 10))

    return make


POOL, DROPOUT = partial(nn.MaxPool2d, 2), partial(nn.Dropout, 0.2)
MLPS = {
    "64-32-1, ReLU, BCE, 128 rows": Job(mlp([64, 32, 1], nn.ReLU), BCE, (128, 64)),
    "10-16-16-1, tanh, MSE, 64 rows": Job(mlp([10, 16, 16, 1], nn.Tanh), MSE, (64, 10)),
    "64-48-48-10, GELU, cross entropy, 100 rows": Job(mlp([64, 48, 48, 10], nn.GELU), CROSS_ENTROPY, (100, 64)),
    "20-64-64-1, layer norm, SiLU, MSE, 32 of 500": Job(
        mlp([20, 64, 64, 1], nn.LayerNorm, nn.SiLU), MSE, (500, 20), 32
    ),
    "30-40-40-5, batch norm, ReLU, dropout, cross entropy, 50 of 300": Job(
        mlp([30, 40, 40, 5], nn.BatchNorm1d, nn.ReLU, DROPOUT), CROSS_ENTROPY, (300, 30), 50
    ),
    "784-128-10, ReLU, cross entropy, 64 of 256": Job(mlp([784, 128, 10], nn.ReLU), CROSS_ENTROPY, (256, 784), 64),
}
CONVNETS = {
    "1-4-8 channels on 8 × 8, 64 rows": Job(convnet([1, 4, 8], 512, nn.ReLU), CROSS_ENTROPY, (64, 1, 8, 8)),
    "1-8-8 channels on 8 × 8, 64 rows": Job(convnet([1, 8, 8], 512, nn.ReLU), CROSS_ENTROPY, (64, 1, 8, 8)),
    "1-8-16 channels on 8 × 8, pooled, 64 rows": Job(
        convnet([1, 8, 16], 64, nn.ReLU, POOL), CROSS_ENTROPY, (64, 1, 8, 8)
    ),
    "1-8-16 channels on 28 × 28, pooled, 32 of 128": Job(
        convnet([1, 8, 16], 784, nn.ReLU, POOL), CROSS_ENTROPY, (128, 1, 28, 28), 32
    ),
}


def with_torchlt(job, x, y, steps, judged):
    learner = learners.GradientDescent(job.make_model, job.loss, steps=steps, lr=RATE, batch_size=job.batch_size)
    return learner.fit(x, y).on_shared(judged)


def samples(job, trials, device):
    """Random inputs, with targets from a linear teacher."""
    x = torch.randn(trials, *job.shape, device=device)
    outputs = job.make_model()[-1].out_features
    scores = x.flatten(2) @ torch.randn(x[0, 0].numel(), outputs, device=device) / x[0, 0].numel() ** 0.5
    return x, scores if job.loss is MSE else (scores > 0).float() if job.loss is BCE else scores.argmax(2)


def step_times(job, methods, trials, device, seconds, rounds):
    """Each method's seconds for a further step of one network: the slope between a short run and a long one."""
    x, y = samples(job, trials, device)
    short, runs = 12, {}
    for name, method in methods.items():
        count = LOOPED if method is fused_loop else trials
        run = partial(method, job, x[:count], y[:count], judged=x[0])
        reached = job.loss(run(short)[0], y[0])
        if not runs:
            ours = reached
        assert 0.1 < reached / ours < 10, (name, reached, ours)  # only roughly, since each starts from its own weights
        further = 25
        while harness.time_once(partial(run, short + further), device) < seconds and further < 3200:
            further *= 2
            run(short + further)  # JAX compiles for each step count
        runs[name] = run, further, count
    slopes = {name: [] for name in runs}
    for _ in range(rounds):
        for name, (run, further, count) in runs.items():
            times = [harness.time_once(partial(run, steps), device) for steps in (short, short + further)]
            slopes[name].append((times[1] - times[0]) / further / count)
    return {name: statistics.median(values) for name, values in slopes.items()}


def row(label, job, trials, device, seconds=0.5, rounds=5, with_jax=True):
    methods = {"ours": with_torchlt, "loop": fused_loop, "recipe": torch_func}
    if with_jax and label in MLPS and importlib.util.find_spec("jax"):
        methods["JAX"] = warm_jax
    times = step_times(job, methods, trials, device, seconds, rounds)
    cells = [harness.duration(times["ours"])]
    for name in ("loop", "recipe", "JAX"):
        cells.append(f"{harness.duration(times[name])} ({times[name] / times['ours']:.2f}×)" if name in times else "")
    print(f"| {label} | {' | '.join(cells)} |", flush=True)
    return times


def run(device):
    on_card = device.type == "cuda"
    for label, job in MLPS.items():
        row(label, job, 1000 if on_card else 20 if job.shape[1] > 500 else 100, device)
    for label, job in CONVNETS.items():
        row(label, job, 500 if on_card else 20, device)


def targets(device, small):
    """The H100 targets."""
    settings = {"seconds": 0, "rounds": 1} if small else {"seconds": 0.4, "rounds": 3}
    label, job = next(iter(MLPS.items()))
    times = row(label, job, 4 if small else 1000, device, **settings, with_jax=False)
    harness.at_least("each further step of 1,000 MLPs", times["recipe"] / times["ours"], 6, "× the torch.func recipe")
    label, job = next(iter(CONVNETS.items()))
    times = row(label, job, 4 if small else 1000, device, **settings)
    harness.at_least("each further step of 1,000 convnets", times["loop"] / times["ours"], 100, "× a fused-Adam loop")
    harness.print_header()
    risk_gap.loop_target(device, small)
