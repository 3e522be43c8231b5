"""Real data sets with class labels, from the packages that ship them."""

import numpy as np
import pandas as pd
import statsmodels.datasets
from sklearn import datasets
from sklearn.model_selection import train_test_split

from benchmarks.many_rows_data import packaged

MOST_ROWS = 1200


def from_table(table, target, inputs):
    table = table[[target, *inputs]].dropna()
    table = table.sample(min(len(table), MOST_ROWS), random_state=0)
    return pd.get_dummies(table[inputs], drop_first=True).to_numpy(float), pd.factorize(table[target], sort=True)[0]


def penguins():
    inputs = ["bill_length_mm", "bill_depth_mm", "flipper_length_mm", "body_mass_g", "species"]
    return from_table(packaged("plotnine", "penguins.csv"), "sex", inputs)


def cars():
    return from_table(packaged("plotnine", "mpg.csv"), "drv", ["displ", "year", "cyl", "cty", "hwy"])


def diamonds():
    return from_table(packaged("plotnine", "diamonds.csv"), "cut", ["carat", "depth", "table", "price", "x", "y", "z"])


def counties():
    inputs = ["area", "popdensity", "percwhite", "perchsd", "percollege", "percprof", "percbelowpoverty"]
    return from_table(packaged("plotnine", "midwest.csv"), "inmetro", inputs)


def votes():
    inputs = ["TVnews", "selfLR", "ClinLR", "DoleLR", "PID", "age", "educ", "income"]
    return from_table(statsmodels.datasets.anes96.load_pandas().data, "vote", inputs)


def affairs():
    table = statsmodels.datasets.fair.load_pandas().data
    return from_table(table.assign(affairs=table["affairs"] > 0), "affairs", list(table.columns.drop("affairs")))


SETS = {
    "iris": lambda: datasets.load_iris(return_X_y=True),
    "wine": lambda: datasets.load_wine(return_X_y=True),
    "breast cancer": lambda: datasets.load_breast_cancer(return_X_y=True),
    "penguins' sex": penguins,
    "cars' drive": cars,
    "metropolitan counties": counties,
    "votes in 1996": votes,
    "affairs": affairs,
    "diamonds' cut": diamonds,
    "digits": lambda: datasets.load_digits(return_X_y=True),
}


def halves(name, seed=0):
    """Training inputs and labels, then held-out ones."""
    inputs, labels = SETS[name]()
    x, new, y, truth = train_test_split(inputs, labels, test_size=0.5, random_state=seed, stratify=labels)
    return x, y, new, truth


def standardised(name, x, new):
    """For the peers, which have one lengthscale. Digits' pixels share a unit already."""
    centre, scale = x.mean(0), np.full(64, 8.0) if name == "digits" else x.std(0)
    return (x - centre) / scale, (new - centre) / scale
