"""Exact training and prediction for models written in gpytorch."""

from torchlt.gp._drop_in.marginal import ExactMarginalLogLikelihood
from torchlt.gp._drop_in.prediction import predict

__all__ = ["ExactMarginalLogLikelihood", "predict"]
