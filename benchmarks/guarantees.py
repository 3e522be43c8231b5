"""bounds on metrics, thresholds and sets from a million scores; then how much the decisions give up, beside MAPIE's."""

import warnings
from functools import partial

import numpy as np
from scipy import special, stats
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.metrics import precision_recall_curve, roc_auc_score

from benchmarks.harness import compare, print_header
from torchlt import metrics, risk

ROWS, TRIALS, SHIFT, SHARE = 1_000_000, 200, 2.5, 0.3
LEVELS = {"recall": 0.9, "precision": 0.8, "false_positive_rate": 0.1}


class Given(ClassifierMixin, BaseEstimator):
    """Stored probabilities as the fitted estimator that MAPIE needs."""

    def fit(self, x, y):
        self.classes_, self.n_features_in_ = np.arange(x.shape[1]), x.shape[1]
        return self

    def predict_proba(self, x):
        return x

    def predict(self, x):
        return x.argmax(1)


class GivenValues(RegressorMixin, BaseEstimator):
    def fit(self, x, y):
        self.n_features_in_ = 1
        return self

    def predict(self, x):
        return x[:, 0]


def scored(n, seed=0):
    """Probabilities from logits that are normal in each class."""
    random = np.random.default_rng(seed)
    y = (random.random(n) < SHARE).astype(int)
    return special.expit(random.standard_normal(n) + SHIFT * (y - 0.5)), y


def our_threshold(name, scores, y):
    try:
        return risk.choose_threshold(scores, y, **{name: LEVELS[name]}).threshold
    except risk.NotEnoughData:
        return None


def mapies_threshold(name, scores, y, procedure="bonferroni_holm"):
    from mapie.risk_control import BinaryClassificationController

    kind = {"false_positive_rate": "fpr"}.get(name, name)
    controller = BinaryClassificationController(lambda x: x, kind, LEVELS[name], 0.95, fwer_method=procedure)
    return controller.calibrate(np.c_[1 - scores, scores], y).best_predict_param


def kept(name, threshold):
    """What a threshold keeps: specificity where recall is required, and otherwise recall. None keeps nothing."""
    if threshold is None:
        return 0.0
    logit = special.logit(threshold)
    return stats.norm.cdf(logit + SHIFT / 2) if name == "recall" else stats.norm.sf(logit - SHIFT / 2)


def near(tolerance):
    return partial(np.testing.assert_allclose, rtol=0, atol=tolerance)


def time_thresholds(device):
    scores, y = scored(ROWS)
    auc = {"scikit-learn, value alone": partial(roc_auc_score, y, scores)}
    compare(
        "AUC and its bound",
        device,
        lambda: risk.certify(None, (scores, y), metrics.AUC()).empirical,
        auc,
        near(1e-12),
        rounds=5,
    )

    def from_curve(name):
        precisions, recalls, thresholds = precision_recall_curve(y, scores)
        return thresholds[recalls[:-1] >= 0.9][-1] if name == "recall" else thresholds[precisions[:-1] >= 0.8][0]

    for name in ("recall", "precision"):
        peers = {
            "scikit-learn, measured curve": partial(from_curve, name),
            "MAPIE": partial(mapies_threshold, name, scores, y),
        }
        compare(f"a threshold for {name}", device, partial(our_threshold, name, scores, y), peers, near(0.02), rounds=3)


def time_sets(device):
    from mapie.classification import SplitConformalClassifier
    from mapie.regression import SplitConformalRegressor

    random = np.random.default_rng(0)
    logits = 2 * random.standard_normal((ROWS, 10))
    chances, labels = special.softmax(logits, 1), (logits + random.gumbel(size=logits.shape)).argmax(1)
    values, targets, new = logits[:, :1].copy(), logits[:, 0] + logits[:, 1], slice(10_000)

    def their_sets():
        calibrated = SplitConformalClassifier(Given().fit(chances, labels), 0.9).conformalize(chances, labels)
        return calibrated.predict_set(chances[new])[1].sum(1).mean()

    def their_intervals():
        calibrated = SplitConformalRegressor(GivenValues().fit(values, targets), 0.9).conformalize(values, targets)
        return np.diff(calibrated.predict_interval(values[new])[1][..., 0]).mean()

    def our_sets():
        return (
            risk.prediction_sets(chances, labels, coverage=0.9, delta=None)(chances[new]).sum(1).double().mean().item()
        )

    def our_intervals():
        lower, upper = risk.prediction_sets(values, targets, coverage=0.9, delta=None)(values[new])
        return (upper - lower).mean().item()

    compare("sets of 10 classes, and 10,000 predicted", device, our_sets, {"MAPIE": their_sets}, near(1e-3), rounds=3)
    compare("intervals, and 10,000 predicted", device, our_intervals, {"MAPIE": their_intervals}, near(1e-3), rounds=3)


def what_is_kept():
    print()
    print_header(("requirement", "rows", "torchlt keeps", "MAPIE's default", "MAPIE's fixed sequence"))
    for name, level in LEVELS.items():
        for n in (200, 1000, 10_000):
            choosers = [our_threshold, mapies_threshold]
            if name != "precision":  # a fixed sequence needs a monotone risk
                choosers.append(partial(mapies_threshold, procedure="fixed_sequence"))
            samples = [scored(n, seed) for seed in range(TRIALS)]
            means = [np.mean([kept(name, choose(name, *sample)) for sample in samples]) for choose in choosers]
            cells = [f"{mean:.3f}" for mean in means] + [""] * (3 - len(means))
            print(f"| {name.replace('_', ' ')} {level} | {n:,} | {' | '.join(cells)} |", flush=True)


def run(device):
    warnings.simplefilter("ignore")  # MAPIE's, when it finds no threshold
    time_thresholds(device)
    time_sets(device)
    what_is_kept()
