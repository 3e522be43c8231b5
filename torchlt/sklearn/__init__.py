"""The Gaussian processes as scikit-learn estimators."""

from torchlt._core.names import publish
from torchlt.sklearn._estimators import GPClassifier, GPRegressor

__all__ = ["GPClassifier", "GPRegressor"]
publish(__name__)
