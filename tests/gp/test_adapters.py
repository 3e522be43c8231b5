"""The estimators on tables, in searches, and beside scikit-learn's own."""

import pickle
from pathlib import Path

import gpytorch
import numpy as np
import pandas
import polars
import pytest
from gpytorch import kernels as K
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency

from torchlt.sklearn import GPClassifier, GPRegressor

GENERATOR = np.random.default_rng(0)
X, NEW = GENERATOR.normal(size=(24, 2)), GENERATOR.normal(size=(3, 2))
Y = np.sin(2 * X[:, 0]) + 0.1 * GENERATOR.normal(size=24)
TABLE = pandas.DataFrame(
    {"date": pandas.date_range("2020-01-01", periods=24, unit="us"), "kind": pandas.Categorical([1, 20, 3] * 8)}
)
SALES = np.sin(np.arange(24) / 4) + np.array([0, 1, 5] * 8)


def ours(lengthscale=0.7):
    estimator = GPRegressor(K.ScaleKernel(K.RBFKernel()), mean=gpytorch.means.ZeroMean(), noise_variance=0.1)
    return estimator.set_params(fit_noise=False, kernel__outputscale=1.3, kernel__base_kernel__lengthscale=lengthscale)


def theirs(lengthscale=0.7):
    return GaussianProcessRegressor(1.3 * kernels.RBF(lengthscale), alpha=0.1, optimizer=None)


@pytest.mark.parametrize("y", [None, Y, np.stack([Y, X[:, 1]], 1)], ids=["prior", "one target", "two targets"])
def test_moments_draws_and_evidence_are_scikit_learns(y, device):
    estimator, oracle = ours().set_params(device=device), theirs()
    if y is not None:
        estimator.fit(X, y), oracle.fit(X, y)
        assert estimator.log_marginal_likelihood_value_ == pytest.approx(oracle.log_marginal_likelihood_value_, 1e-11)
        assert estimator.log_marginal_likelihood() == pytest.approx(oracle.log_marginal_likelihood(), 1e-11)
    for option in ({"return_std": True}, {"return_cov": True}):
        for got, expected in zip(estimator.predict(NEW, **option), oracle.predict(NEW, **option), strict=True):
            assert_allclose(got, expected, atol=1e-11, strict=True)

    draws = estimator.sample_y(NEW, 20_000)
    mean, covariance = oracle.predict(NEW, return_cov=True)
    assert estimator.sample_y(NEW).shape == oracle.sample_y(NEW).shape
    assert_allclose(draws.mean(-1), mean, atol=0.04)
    assert_allclose(np.cov(draws.reshape(3, -1, 20_000)[:, -1]), covariance.reshape(3, 3, -1)[..., -1], atol=0.05)
    assert (estimator.sample_y(NEW, 20_000) == draws).all()
    assert (estimator.sample_y(NEW, 20_000, random_state=1) != draws).all()


def test_no_evidence_before_fit():
    assert not hasattr(GPRegressor(), "log_marginal_likelihood_value_")
    with pytest.raises(NotFittedError):
        GPClassifier().log_marginal_likelihood()


def test_a_search_over_lengthscales_scores_those_lengthscales():
    lengths, estimator = [0.05, 0.7, 20.0], ours()
    grid = {"gpregressor__kernel__base_kernel__lengthscale": lengths}
    search = GridSearchCV(make_pipeline(StandardScaler(), estimator), grid, cv=2).fit(X, Y)
    expected = [cross_val_score(make_pipeline(StandardScaler(), theirs(each)), X, Y, cv=2).mean() for each in lengths]
    assert_allclose(search.cv_results_["mean_test_score"], expected, rtol=1e-9)


def test_nested_values_are_exact_and_leave_the_users_kernel_alone():
    kernel, mean = K.ScaleKernel(K.MaternKernel(ard_num_dims=2)) + K.LinearKernel(), gpytorch.means.ConstantMean()
    before = pickle.dumps({name: value.tolist() for name, value in kernel.state_dict().items()})
    values = {
        "kernel__kernels__0__base_kernel__lengthscale": [0.1, 0.3],
        "kernel__kernels__0__base_kernel__nu": 0.5,
        "kernel__kernels__1__variance": 0.1,
        "mean__constant": 0.1,
    }
    estimator = clone(GPRegressor(kernel, mean=mean).set_params(**values)).fit(X, Y)
    fitted = GPRegressor(estimator.model_.kernel, mean=estimator.model_.mean).get_params()
    for name, value in values.items():
        assert_allclose(fitted[name], value, rtol=1e-14)
    assert fitted["kernel__kernels__0__outputscale"] != estimator.get_params()["kernel__kernels__0__outputscale"]
    assert pickle.dumps({name: value.tolist() for name, value in kernel.state_dict().items()}) == before
    assert all(parameter.requires_grad for parameter in kernel.parameters())
    assert kernel.kernels[0].base_kernel.nu == 2.5 and mean.constant == 0


def test_a_value_can_be_a_start_and_a_round_trip_fixes_nothing():
    estimator = GPRegressor(K.ScaleKernel(K.RBFKernel()))
    estimator.set_params(**estimator.get_params())
    estimator.set_params(kernel__outputscale_fixed=False, kernel__outputscale=50.0)
    assert all(parameter.requires_grad for parameter in estimator.kernel.parameters())
    assert estimator.fit(X, Y).model_.kernel.outputscale < 10


def test_a_part_can_be_replaced():
    part = K.RBFKernel(active_dims=[1])
    estimator = ours().set_params(kernel__base_kernel__lengthscale=0.7, kernel__base_kernel=part)
    assert_allclose(estimator.fit(X, Y).predict(NEW), theirs().fit(X[:, 1:], Y).predict(NEW[:, 1:]), rtol=1e-9)
    assert part.raw_lengthscale == 0


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"kernel__lengthscale": 1.0}, "kernel__base_kernel__lengthscale"),
        ({"kernel__outputscale": -1.0}, "constraint"),
        ({"kernel__base_kernel__lengthscale": [1, 2]}, "one number"),
        ({"kernel__base_kernel__nu": 2}, "one of"),
        ({"mean__constant": 2}, "pass a gpytorch mean"),
    ],
)
def test_bad_nested_values_change_nothing(params, message):
    kernel = K.ScaleKernel(K.MaternKernel())
    estimator = GPRegressor(kernel)
    with pytest.raises(ValueError, match=message):
        estimator.set_params(**params)
    assert estimator.kernel is kernel


@pytest.mark.parametrize("kind", [GPRegressor, GPClassifier])
def test_dates_and_categories(kind, device):
    y = SALES if kind is GPRegressor else SALES > 0.9
    by_hand = np.column_stack([np.arange(24), pandas.get_dummies(TABLE["kind"])])
    expected = kind(optimize=False).fit(by_hand, y).predict(by_hand)
    estimator = kind(optimize=False, device=device).fit(TABLE, y)
    assert estimator.n_features_in_ == 2 and estimator.feature_names_in_.tolist() == ["date", "kind"]
    assert_allclose(estimator.predict(TABLE.astype({"date": "datetime64[ns]", "kind": int})), expected)
    assert_allclose(estimator.predict(polars.DataFrame({name: TABLE[name].to_numpy() for name in TABLE})), expected)
    with pytest.warns(UserWarning, match="feature names"):
        assert_allclose(estimator.predict(TABLE.to_numpy()), expected)
    with pytest.raises(ValueError, match="same order"):
        estimator.predict(TABLE[["kind", "date"]])


def test_arrays_of_dates_and_integer_names():
    dates = TABLE[["date"]].to_numpy()
    estimator = GPRegressor(restarts=1).fit(dates, SALES)
    assert_allclose(estimator.predict(dates.astype("datetime64[ns]")), estimator.predict(dates))
    with pytest.raises(TypeError, match="dates"):
        estimator.predict(dates.astype(float))
    with pytest.raises(TypeError, match="dates"):
        ours().fit(X[:, :1], Y).predict(dates)
    numbered = ours().fit(pandas.DataFrame(X), Y)
    assert_allclose(numbered.predict(pandas.DataFrame(NEW)[[1, 0]]), theirs().fit(X, Y).predict(NEW))


@pytest.mark.parametrize("kind", [GPRegressor, GPClassifier])
def test_conventions_for_names_and_missing_values(kind):
    check_dataframe_column_names_consistency(kind.__name__, kind(optimize=False))
    with pytest.raises(ValueError, match="masked"):
        kind().fit(X, np.ma.array(np.arange(24) % 3, mask=np.arange(24) % 3 == 2))
    with pytest.raises(ValueError, match="inconsistent"):
        kind().fit(TABLE, np.arange(23) % 2)
    with pytest.raises(ValueError, match="0 sample"):
        kind().fit(TABLE[:0], [])


def test_stored_estimators_predict_as_they_did():
    stored = pickle.loads((Path(__file__).with_name("stored") / "objects-1.pickle").read_bytes())
    for estimator, method, new, expected in stored["estimators"].values():
        inputs = pandas.DataFrame(new) if isinstance(new, dict) else new
        assert_allclose(getattr(estimator, method)(inputs), expected, atol=1e-6)
        assert clone(estimator).restarts == 0 and np.isfinite(estimator.log_marginal_likelihood_value_)
        assert type(estimator).__module__ == "torchlt.sklearn"
