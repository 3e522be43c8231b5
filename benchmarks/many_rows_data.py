"""Large data sets for Gaussian processes, each with 5,000 rows held out. Inputs, and real targets, are standardised."""

import importlib.util
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib import cbook

HELD_OUT = 5000


class Split(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    new: np.ndarray
    truth: np.ndarray
    kind: str
    """The likelihood, as GPBoost names it."""


def split(x, y, rows, kind="gaussian"):
    x, y = np.asarray(x, float), np.asarray(y, float)
    x = (x - x.mean(0)) / x.std(0)
    if kind == "gaussian":
        y = (y - y.mean()) / y.std()
    order = np.random.default_rng(0).permutation(len(x))
    held, kept = order[:HELD_OUT], order[HELD_OUT : HELD_OUT + rows]
    return Split(x[kept], y[kept], x[held], y[held], kind)


def packaged(package, name):
    """A table that ships with a package, which need not be imported."""
    return pd.read_csv(Path(importlib.util.find_spec(package).origin).parent / "data" / name)


def terrain(rows=100_000):
    """Heights of the Jacksboro fault, from matplotlib's samples."""
    heights = cbook.get_sample_data("jacksboro_fault_dem.npz")["elevation"]
    return split(np.indices(heights.shape).reshape(2, -1).T, heights.ravel(), rows)


def diamonds(rows=48_000):
    """Log prices from nine inputs, with the three grades as ranks."""
    table = packaged("plotnine", "diamonds.csv")
    grades = {
        "cut": ["Fair", "Good", "Very Good", "Premium", "Ideal"],
        "color": list("JIHGFED"),
        "clarity": ["I1", "SI2", "SI1", "VS2", "VS1", "VVS2", "VVS1", "IF"],
    }
    for name, levels in grades.items():
        table[name] = table[name].map(levels.index)
    return split(table.drop(columns="price"), np.log(table["price"]), rows)


def flights(rows=100_000):
    """Arrival delays of New York's flights in 2013, from five inputs."""
    table = packaged("nycflights13", "flights.csv.zip").dropna(subset=["arr_delay", "air_time"])
    day = pd.to_datetime(table[["year", "month", "day"]]).dt.dayofyear
    minute = 60 * table["hour"] + table["minute"]
    x = np.stack([day, minute, table["sched_arr_time"], table["distance"], table["air_time"]], 1)
    return split(x, table["arr_delay"], rows)


def field(rows, dim=2, seed=0):
    """Uniform points, and a Matérn-3/2 draw of variance 1 at them, from random features."""
    random = np.random.default_rng(seed)
    x = random.random((rows + HELD_OUT, dim))
    lengthscales = np.full(dim, 0.05) if dim == 2 else 0.4 * np.arange(1, dim + 1)
    frequencies = random.standard_normal((dim, 1000)) / np.sqrt(random.chisquare(3, 1000) / 3) / lengthscales[:, None]
    phases = random.uniform(0, 2 * np.pi, 1000)
    values = [np.cos(part @ frequencies + phases).sum(1) for part in np.array_split(x, len(x) // 2000 + 1)]
    return x, np.concatenate(values) * np.sqrt(2 / 1000), random


def simulated(rows, dim=2):
    x, values, random = field(rows, dim)
    return split(x, values + 0.1 * random.standard_normal(len(x)), rows)


def two_classes(rows=100_000):
    x, values, random = field(rows)
    return split(x, values + random.standard_normal(len(x)) > 0, rows, "bernoulli_probit")


def counts(rows=100_000):
    x, values, random = field(rows)
    return split(x, random.poisson(np.exp(values)), rows, "poisson")
