"""Gaussian processes on gpytorch's kernels and means: exact at every size, in float64."""

from torchlt._core.names import publish
from torchlt.gp._classification import GPClassification
from torchlt.gp._conditioning import condition
from torchlt.gp._drop_in import ExactMarginalLogLikelihood, predict
from torchlt.gp._fitting.report import FitReport
from torchlt.gp._observations import LikelihoodPrediction
from torchlt.gp._prediction import ClassPrediction, Prediction
from torchlt.gp._regression import GPRegression

__all__ = [
    "ClassPrediction",
    "ExactMarginalLogLikelihood",
    "FitReport",
    "GPClassification",
    "GPRegression",
    "LikelihoodPrediction",
    "Prediction",
    "condition",
    "predict",
]
publish(__name__)
