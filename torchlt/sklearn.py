"""The Gaussian processes as scikit-learn estimators."""

import copy
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from torchlt import gp
from torchlt._core.inputs import Device, TensorLike, as_device, as_tensor
from torchlt.likelihoods import Bernoulli


class GPRegressor(MultiOutputMixin, RegressorMixin, BaseEstimator):
    """`gp.GPRegression` as an estimator. The kernel and mean are copied; the fitted model is ``model_``.

    >>> x = np.linspace(0, 6, 30)[:, None]
    >>> GPRegressor().fit(x, np.sin(x[:, 0])).predict([[np.pi / 2]]).round(3)
    array([1.])
    """

    def __init__(
        self,
        kernel: Any = None,
        *,
        mean: Any = None,
        noise_variance: TensorLike = None,
        fit_noise: bool = True,
        optimize: bool = True,
        device: Device = "cpu",
    ) -> None:
        self.kernel, self.mean, self.optimize, self.device = kernel, mean, optimize, device
        self.noise_variance, self.fit_noise = noise_variance, fit_noise

    def fit(self, X: TensorLike, y: TensorLike) -> Self:
        X, y = validate_data(self, X, y, multi_output=True, y_numeric=True, dtype=np.float64)
        kernel, mean = copy.deepcopy((self.kernel, self.mean))
        inputs = as_tensor(X, "X").to(as_device(self.device))
        model = gp.GPRegression(
            inputs, y, kernel=kernel, mean=mean, noise_variance=self.noise_variance, fit_noise=self.fit_noise
        )
        self.model_ = model.fit(progress=False) if self.optimize else model
        return self

    def predict(self, X: TensorLike, return_std: bool = False, return_cov: bool = False) -> Any:
        """The posterior mean and, on request, the latent function's standard deviation or covariance."""
        if return_std and return_cov:
            raise ValueError("ask for return_std or return_cov, not both")
        check_is_fitted(self)
        X = validate_data(self, X, reset=False, dtype=np.float64)
        if not (return_std or return_cov):
            return _array(self.model_.predict_mean(X))
        prediction = self.model_.predict(X)
        if return_cov:
            covariance = self.model_.posterior(X).covariance_matrix
            return _array(prediction.mean), _array(covariance.movedim(0, -1) if covariance.ndim == 3 else covariance)
        return _array(prediction.mean), _array(prediction.variance.sqrt())


class GPClassifier(ClassifierMixin, BaseEstimator):
    """`gp.GPClassification` as an estimator. ``link="probit"`` is for two classes. The fitted model is ``model_``."""

    def __init__(
        self,
        kernel: Any = None,
        *,
        mean: Any = None,
        link: str = "logit",
        optimize: bool = True,
        device: Device = "cpu",
    ) -> None:
        self.kernel, self.mean, self.link, self.optimize, self.device = kernel, mean, link, optimize, device

    def fit(self, X: TensorLike, y: TensorLike) -> Self:
        X, y = validate_data(self, X, y, dtype=np.float64)
        check_classification_targets(y)
        self.classes_, numbers = np.unique(y, return_inverse=True)
        kernel, mean = copy.deepcopy((self.kernel, self.mean))
        inputs, likelihood = (
            as_tensor(X, "X").to(as_device(self.device)),
            None if self.link == "logit" else Bernoulli(self.link),
        )
        model = gp.GPClassification(inputs, numbers, kernel=kernel, mean=mean, likelihood=likelihood)
        self.model_ = model.fit(progress=False) if self.optimize else model
        return self

    def predict_proba(self, X: TensorLike) -> np.ndarray:
        return _array(self._prediction(X).probabilities)

    def predict(self, X: TensorLike) -> Any:
        labels = self._prediction(X).labels
        return self.classes_[labels]

    def _prediction(self, X: TensorLike) -> gp.ClassPrediction:
        check_is_fitted(self)
        return self.model_.predict(validate_data(self, X, reset=False, dtype=np.float64))


def _array(values: torch.Tensor) -> np.ndarray:
    return values.detach().cpu().numpy()
