"""the largest gap over a class in float64, against a NumPy loop; the floor draws and sorts the samples."""

import math
from functools import partial

import numpy as np
import torch
from scipy import stats

from benchmarks.harness import Scaled, at_least, compare, report, time_once
from torchlt import hypotheses, problems, risk

UNIT, LOW, HIGH = torch.distributions.Uniform(0.0, 1.0), 0.3, 0.7
LOOP = "NumPy loop"
KUIPER_LOOP = "NumPy loop for Kuiper's statistic"


def interval_loop(n, trials, flip):
    generator, gaps, slope = np.random.default_rng(0), [], 1 - 2 * flip
    knots = np.array([0, LOW, HIGH, 1])
    mass = slope * (knots - 2 * (knots.clip(LOW, HIGH) - LOW))
    for _ in range(trials):
        u = np.sort(np.concatenate([generator.random(n), knots]))
        positive = (u >= LOW) & (u <= HIGH)
        signs = 1.0 - 2.0 * (positive ^ (generator.random(n + 4) < flip) if flip else positive)
        signs[u.searchsorted(knots)] = 0
        path = np.empty(2 * n + 8)
        path[1::2] = signs.cumsum() / n - np.interp(u, knots, mass)
        path[::2] = path[1::2] - signs / n
        constant = (1 - signs.sum() / n) / 2 - flip - slope * (HIGH - LOW)
        rise, fall = (path - np.minimum.accumulate(path)).max(), (np.maximum.accumulate(path) - path).max()
        gaps.append(max(rise + constant, fall - constant))
    return gaps


def kuiper_loop(n, trials):
    generator, steps = np.random.default_rng(0), np.arange(n) / n
    return [np.ptp(np.sort(generator.random(n)) - steps) + 1 / n for _ in range(trials)]


def ours(cls, problem, n, trials, device):
    return risk.uniform_gap(cls, problem, sizes=[n], trials=trials, device=device, progress=False).gap[0]


def same_law(gaps, theirs):
    assert stats.ks_2samp(gaps.cpu(), theirs).pvalue > 1e-4


def time_intervals(n, flip, trials, looped, device):
    """The loop runs ``looped`` of the trials, and is scaled."""
    problem = problems.Concept(hypotheses.IntervalUnion([(LOW, HIGH)]), UNIT, flip)
    work = partial(ours, hypotheses.Intervals(), problem, n, trials, device)
    peer = {LOOP: Scaled(partial(interval_loop, n, looped, flip), trials / looped)}
    floor = None
    if device.type == "cpu":
        floor = Scaled(lambda: np.random.default_rng(0).random((trials // 50, n)).sort(), 50)
    label = f"intervals, n = {n:,}, flip {flip}, {trials:,} trials"
    return compare(label, device, work, peer, same_law, floor, rounds=5)


def time_one_label(n, trials, looped, device):
    nothing = problems.Concept(hypotheses.Threshold(math.inf), UNIT)
    work = partial(ours, hypotheses.Intervals(), nothing, n, trials, device)
    peer = {KUIPER_LOOP: Scaled(partial(kuiper_loop, n, looped), trials / looped)}
    return compare(f"intervals, n = {n:,}, one label, {trials:,} trials", device, work, peer, same_law, rounds=5)


def run(device):
    scale = 100 if device.type == "cuda" else 1
    for n, trials, flip in ((1000, 10_000, 0.1), (1000, 10_000, 0.0), (37, 10_000, 0.1), (100_003, 100, 0.1)):
        time_intervals(n, flip, trials * scale, trials // 5, device)
    time_one_label(1000, 10_000 * scale, 2000, device)

    box = problems.Concept(hypotheses.Box([LOW] * 2, [HIGH] * 2), torch.distributions.Uniform(torch.zeros(2), 1.0), 0.1)
    rows = problems.Population(*(part[0] for part in box.draw(1, 500, device)[:2]))
    for label, cls, problem, n, trials in (
        ("rectangles, n = 100", hypotheses.Boxes(2), box, 100, 100),
        ("rectangles, n = 1,000", hypotheses.Boxes(2), box, 1000, 1),
        ("halfplanes on 500 rows", hypotheses.Halfspaces(2), rows, 100, 200),
    ):
        report(f"{label}, {trials} trials", time_once(partial(ours, cls, problem, n, trials, device), device))


def targets(device, small):
    trials = 100 if small else 1_000_000
    looped = min(trials, 2000)
    times = time_intervals(1000, 0.1, trials, looped, device)
    at_least("uniform_gap, intervals, n = 1,000", times[LOOP] / times["ours"], 300, "× a NumPy loop")
    times = time_one_label(1000, trials, looped, device)
    at_least("the same with one label", times[KUIPER_LOOP] / times["ours"], 300, "× a NumPy loop")
