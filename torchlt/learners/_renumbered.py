"""Classifiers that take only the labels 0, 1, 2, … with none left out, as XGBoost's do."""

from typing import Any

import numpy as np

# Only this complaint leads to new numbers. After any other, they could change what a class weight refers to.
_COMPLAINT = "Invalid classes inferred from unique values of `y`"


class Renumbered:
    """An ``estimator`` that was fitted to places in ``classes_``, and predicts the labels in those places."""

    def __init__(self, estimator: Any, classes: np.ndarray) -> None:
        self.estimator = estimator
        self.classes_ = classes

    @classmethod
    def fit_as_needed(cls, estimator: Any, x: Any, y: Any) -> Any:
        """Fit to the labels as they are or, if the estimator insists, to their places in sorted order."""
        try:
            estimator.fit(x, y)
        except ValueError as error:
            if _COMPLAINT not in str(error):
                raise
            classes, places = np.unique(np.asarray(y), return_inverse=True)
            estimator.fit(x, places)
            return cls(estimator, classes)
        return estimator

    def predict(self, x: Any) -> Any:
        return self.classes_[self.estimator.predict(x).astype(np.int64)]

    def __getattr__(self, name: str) -> Any:
        if name == "estimator" or name.startswith("__"):  # pickle asks before there is an estimator
            raise AttributeError(name)
        return getattr(self.estimator, name)
