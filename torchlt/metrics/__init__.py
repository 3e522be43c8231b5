"""Accuracy, precision, recall, specificity, F1 and AUC, which `risk.certify` bounds from below."""

from torchlt._core.names import publish
from torchlt.metrics._auc import AUC
from torchlt.metrics._base import Metric
from torchlt.metrics._rates import F1, Accuracy, Precision, Recall, Specificity

__all__ = ["AUC", "F1", "Accuracy", "Metric", "Precision", "Recall", "Specificity"]
publish(__name__)
