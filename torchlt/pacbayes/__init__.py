"""Stochastic classifiers that certify themselves on their training data."""

from torchlt._core.names import publish
from torchlt.pacbayes._bound import certify, objective
from torchlt.pacbayes._fit import fit
from torchlt.pacbayes._posterior import GaussianPosterior

__all__ = ["GaussianPosterior", "certify", "fit", "objective"]
publish(__name__)
