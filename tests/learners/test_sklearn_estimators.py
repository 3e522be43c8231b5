"""Estimators with needs of their own, against scikit-learn and XGBoost called directly on the same samples."""

import warnings

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.datasets import load_iris, make_multilabel_classification
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV, Ridge
from sklearn.metrics import brier_score_loss, hamming_loss
from sklearn.model_selection import GridSearchCV, learning_curve
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from xgboost import XGBClassifier

from torchlt import learners, losses, problems, risk

X, Y = load_iris(return_X_y=True)
X = X + np.random.default_rng(0).normal(0, 0.01, X.shape)  # so that a row is known by its values
ERRORS = losses.ZeroOneLoss()


def true_risks(estimator, x, y, loss=ERRORS, sizes=(30,), trials=3, **settings):
    learner, problem = learners.Sklearn(estimator, **settings), problems.Holdout(x, y)
    return risk.risk_gap(learner, problem, loss, sizes=sizes, trials=trials, device="cpu", progress=False).true.numpy()


def splits(x, y, size=30, trials=3):
    """The training and test rows of each trial."""
    found = []

    def fit(rows, _):
        train = (np.nan_to_num(rows.numpy())[:, None] == np.nan_to_num(x)).all(2).argmax(1)
        found.append((train, np.setdiff1d(np.arange(len(x)), train)))
        return lambda new: new[:, 0]

    problem = problems.Holdout(x, y)
    risk.risk_gap(learners.Function(fit), problem, lambda p, _: p, sizes=[size], trials=trials, device="cpu")
    return found[-trials:]


@pytest.mark.parametrize(
    ("estimator", "x", "y"),
    [
        (HistGradientBoostingClassifier(min_samples_leaf=3, max_iter=5), np.where(X > 5.8, np.nan, X), Y),
        (SVC(kernel="precomputed"), X @ X.T, Y),
        (KNeighborsClassifier(metric="precomputed"), np.linalg.norm(X[:, None] - X, axis=2), Y),
        (make_pipeline(SVC(kernel="precomputed")), X @ X.T, np.array(list("cab"))[Y]),
    ],
)
def test_as_in_learning_curve(estimator, x, y):
    scores = learning_curve(estimator, x, y, train_sizes=[30], cv=splits(x, y))[2]
    np.testing.assert_allclose(true_risks(estimator, x, y), 1 - scores)


@pytest.mark.parametrize("method", ["predict", "predict_proba"])
@pytest.mark.parametrize("size", [1, 30])
def test_a_frozen_estimator_is_never_replaced_or_changed(size, method):
    model = LogisticRegression(max_iter=500).fit(X, Y)
    weights, x, y = model.coef_.copy(), X[:120], Y[:120]
    expected = [1 - model.score(x[test], y[test]) for _, test in splits(x, y, size)]
    np.testing.assert_allclose(true_risks(FrozenEstimator(model), x, y, sizes=[size], method=method)[0], expected)
    assert true_risks(FrozenEstimator(model), X[:100], Y[:100], method=method).max() < 0.1
    assert np.array_equal(model.coef_, weights)


@pytest.mark.parametrize(
    "estimator",
    [
        RandomForestClassifier(5, random_state=0),
        OneVsRestClassifier(LogisticRegression()),
        MultiOutputClassifier(LogisticRegression()),
        XGBClassifier(n_estimators=3, n_jobs=1),
    ],
)
def test_several_labels(estimator):
    x, y = make_multilabel_classification(80, n_classes=3, random_state=0)
    errors, briers = [], []
    for train, test in splits(x, y):
        model = clone(estimator).fit(x[train], y[train])
        chances = model.predict_proba(x[test])
        chances = np.stack([part[:, 1] for part in chances], 1) if isinstance(chances, list) else chances
        errors.append(hamming_loss(y[test], model.predict(x[test])))
        briers.append(np.square(chances - y[test]).mean())
    np.testing.assert_allclose(true_risks(estimator, x, y)[0], errors, rtol=1e-6)
    np.testing.assert_allclose(true_risks(estimator, x, y, losses.MSELoss(), method="predict_proba")[0], briers)


@pytest.mark.parametrize("y", [Y, Y + (X[:, 1] > 3.1) * 3])
@pytest.mark.parametrize(
    "wrap", [lambda svc: svc, lambda svc: GridSearchCV(make_pipeline(StandardScaler(), svc), {}, cv=2)]
)
@pytest.mark.filterwarnings("ignore:The least populated class")
def test_margins_of_pairs_become_those_of_classes(wrap, y):
    pairs, classes = (
        true_risks(
            wrap(SVC(decision_function_shape=shape)), X, y, losses.CrossEntropyLoss(), method="decision_function"
        )
        for shape in ("ovo", "ovr")
    )
    np.testing.assert_allclose(pairs, classes)


def test_the_brier_score_with_signs():
    y, estimator = 2 * (Y == 2) - 1, LogisticRegression(class_weight={-1: 1, 1: 2})
    expected = [
        brier_score_loss(y[test], clone(estimator).fit(X[train], y[train]).predict_proba(X[test])[:, 1])
        for train, test in splits(X, y)
    ]
    np.testing.assert_allclose(true_risks(estimator, X, y, losses.MSELoss(), method="predict_proba")[0], expected)
    fits = learners.Sklearn(estimator, method="predict_proba").fit(X[None], y[None])
    with pytest.raises(ValueError, match="labels of 0 and 1"):
        fits.for_loss(losses.MSELoss())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("names", [[0, 1, 2], ["a", "b", "c"], [-1, 1, 1]])
def test_xgboost_takes_any_labels_and_samples_that_lack_some(names):
    estimator, y = XGBClassifier(n_estimators=3, min_child_weight=0, n_jobs=1), np.array(names)[Y]
    expected = []
    for train, test in splits(X, y, 4, 12):
        classes, places = np.unique(y[train], return_inverse=True)
        expected.append((classes[clone(estimator).fit(X[train], places).predict(X[test])] != y[test]).mean())
    np.testing.assert_allclose(true_risks(estimator, X, y, sizes=[4], trials=12)[0], expected)


def test_a_class_that_xgboost_never_saw_has_no_probability():
    x, y = X[Y != 1], Y[Y != 1]
    estimator = XGBClassifier(n_estimators=3, n_jobs=1)
    chances = learners.Sklearn(estimator, method="predict_proba").fit(x[None], y[None])(x[None])[0]
    assert (chances[:, 1] == 0).all()
    np.testing.assert_allclose(chances[:, [0, 2]], clone(estimator).fit(x, y // 2).predict_proba(x))


class Choosy(LogisticRegression):
    def fit(self, x, y):
        if x[0, 0] > 5.8:
            raise ArithmeticError("too long a sepal")
        return super().fit(x, y)


@pytest.mark.parametrize("loss", [ERRORS, losses.CrossEntropyLoss()])
def test_a_failed_fit_costs_only_its_trial(loss):
    with pytest.warns(UserWarning, match="ArithmeticError: too long a sepal") as caught:
        risks = true_risks(Choosy(max_iter=500), X, Y, loss, trials=8)[0]
    failed = np.array([X[train[0], 0] > 5.8 for train, _ in splits(X, Y, trials=8)])
    assert len(caught) == 1 and np.array_equal(np.isnan(risks), failed)
    expected = true_risks(LogisticRegression(max_iter=500), X, Y, loss, trials=8)[0]
    np.testing.assert_allclose(risks[~failed], expected[~failed])
    with pytest.warns(UserWarning, match="too long a sepal"):
        learner = learners.Sklearn(Choosy(max_iter=500))
        assert 0 < risk.bias_variance(learner, problems.Population(X, Y), loss, size=30, trials=8).diverged < 8


@pytest.mark.parametrize("estimator", [KNeighborsClassifier(20), LogisticRegressionCV(Cs=[1], cv=12)])
@pytest.mark.parametrize("loss", [ERRORS, losses.BCELoss()])
def test_a_size_too_small_to_fit_or_predict_leaves_the_others(estimator, loss):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        risks = true_risks(estimator, X, Y == 1, loss, sizes=[11, 70], trials=2)
    assert np.isnan(risks[0]).all() and not np.isnan(risks[1]).any()
    assert sum("2 of 4 trials" in str(warning.message) for warning in caught) == 1


def test_an_estimator_that_always_fails_raises():
    with pytest.raises(ValueError, match="alpha"):
        true_risks(Ridge(-1.0), X, Y, losses.MSELoss(), sizes=[5, 10])
    with pytest.raises(ValueError, match="alpha"):
        learners.Sklearn(Ridge(-1.0)).fit(torch.ones(2, 3, 1), torch.ones(2, 3))
    with pytest.raises(ValueError, match="n_neighbors"):
        learner = learners.Sklearn(KNeighborsClassifier(50))
        risk.bias_variance(learner, problems.Population(X, Y), ERRORS, size=30, trials=3)
    with pytest.raises(ValueError, match="square"):
        true_risks(SVC(kernel="precomputed"), X, Y)
