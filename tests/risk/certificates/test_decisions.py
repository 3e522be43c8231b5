import numpy as np
import pytest
import torch
from matplotlib import pyplot
from scipy import special, stats

from torchlt import plot, risk


@pytest.mark.parametrize("n", [29, 100, 1001])
def test_recall_and_false_positives_take_the_last_rank_that_the_beta_law_allows(n):
    scores, y = np.arange(2.0 * n), np.arange(2 * n) % 2
    missed = (scores[y == 1] <= risk.choose_threshold(scores, y, recall=0.9).threshold).sum()
    taken = (scores[y == 0] > risk.choose_threshold(scores, y, false_positive_rate=0.1).threshold).sum()
    assert missed == taken
    assert stats.beta.sf(0.1, missed + 1, n - missed) <= 0.05 < stats.beta.sf(0.1, missed + 2, n - missed - 1)


@pytest.mark.parametrize("dtype", [torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_tied_scores_pass_in_their_own_dtype(dtype):
    scores, y = torch.tensor([0, 3] * 50).to(dtype), torch.ones(100)
    chosen = risk.choose_threshold(scores + 1, y, recall=0.8)
    assert (scores + 1 > chosen.threshold).all() and chosen(scores + 1).all() and not chosen(scores)[::2].any()
    assert risk.Certificate.from_json(chosen.certificate.to_json()) == chosen.certificate


def test_exact_coverage_of_recall_with_ties():
    n, delta = 25, 0.2
    for low_share in np.linspace(0.05, 0.6, 12):  # at a threshold between the two scores, recall is 1 less this
        is_between = [
            risk.choose_threshold(np.arange(n) >= low, np.ones(n), recall=0.8, delta=delta).threshold >= 0
            for low in range(n + 1)
        ]
        assert low_share <= 0.2 or stats.binom.pmf(range(n + 1), n, low_share) @ is_between <= delta


SHAPES = {
    "rising": lambda s: 0.55 + 0.45 * s,
    "just short everywhere": lambda s: 0.795 + 0 * s,
    "wavy": lambda s: 0.8 + 0.15 * np.sin(25 * s),
    "worst at the top": lambda s: np.where(s > 0.95, 0.3, np.where(s > 0.4, 0.95, 0.2)),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("levels", [8, 4000])
def test_coverage_of_precision(shape, levels):
    random, delta, runs = np.random.default_rng(0), 0.3, 150
    chances = SHAPES[shape]((np.arange(levels) + 0.5) / levels)
    found = failures = 0
    for _ in range(runs):
        scores = np.sort(random.integers(levels, size=600))
        try:
            chosen = risk.choose_threshold(scores, random.random(600) < chances[scores], precision=0.8, delta=delta)
        except risk.NotEnoughData:
            continue
        found, failures = found + 1, failures + (chances[np.arange(levels) > chosen.threshold].mean() < 0.8)
    assert failures <= delta * runs and (found > 0.9 * runs or shape in ("wavy", "just short everywhere"))


def test_too_little_data_says_how_much_would_do():
    for options, y in (({"recall": 0.95}, 1), ({"false_positive_rate": 0.05}, 0)):
        with pytest.raises(risk.NotEnoughData, match="at least 59") as caught:
            risk.choose_threshold(np.arange(58), np.full(58, y), **options)
        risk.choose_threshold(np.arange(caught.value.needed), np.full(59, y), **options)
    scores = np.arange(40)
    with pytest.raises(risk.NotEnoughData, match="about") as caught:
        risk.choose_threshold(scores, scores >= 20, precision=0.95)
    copies = -(-caught.value.needed // 40)
    assert risk.choose_threshold(scores.repeat(copies), scores.repeat(copies) >= 20, precision=0.95).threshold == 19
    with pytest.raises(risk.NotEnoughData, match="unlikely") as caught:
        risk.choose_threshold(scores, scores % 2, precision=0.9)
    assert caught.value.needed is None
    with pytest.raises(risk.NotEnoughData, match="at least 9 "):
        risk.prediction_sets(np.zeros(8), np.arange(8), coverage=0.9, delta=None)


@pytest.mark.parametrize("n", [29, 500])
def test_intervals_take_the_rank_that_each_guarantee_needs(n, device):
    y = torch.arange(1, n + 1, device=device) * (-1) ** torch.arange(n, device=device)
    rank = risk.prediction_sets(0.0 * y, y, coverage=0.9).cutoff
    assert stats.beta.cdf(0.9, rank, n + 1 - rank) <= 0.05 < stats.beta.cdf(0.9, rank - 1, n + 2 - rank)
    average = risk.prediction_sets(0.0 * y, y, coverage=0.9, delta=None)
    assert average.cutoff / (n + 1) >= 0.9 > (average.cutoff - 1) / (n + 1) and "On average" in repr(average)
    lower, upper = risk.prediction_sets(torch.tensor([-1.0, 1.0]).expand(n, 2), y, coverage=0.9)([[5.0, 9.0]])
    assert (lower.item(), upper.item()) == pytest.approx((6 - rank, 8 + rank))


def test_a_tied_target_stays_inside_its_interval():
    outputs, y = np.full(100, 0.1), np.full(100, 0.7000000000000001) + np.arange(100) % 3 * 1e-17
    lower, upper = risk.prediction_sets(outputs, y, coverage=0.9)(outputs)
    assert ((lower.numpy() <= y) & (y <= upper.numpy())).all()


def test_sets_of_classes_from_any_form_of_scores(tmp_path):
    random = np.random.default_rng(0)
    logits = 2 * random.normal(size=(6000, 5))
    y, names = (logits + random.gumbel(size=logits.shape)).argmax(1), np.array(list("edcba"))
    sets = risk.prediction_sets(logits[:1000], y[:1000], coverage=0.9)
    members = sets(logits[1000:])
    assert 0.9 < members[range(5000), y[1000:]].double().mean() < 0.94 and members.sum(1).double().mean() < 3
    chances = special.softmax(logits, 1)
    named = risk.prediction_sets(chances[:1000], names[y[:1000]], coverage=0.9, classes=names)
    named.save(tmp_path / "sets")
    assert risk.load(tmp_path / "sets")(chances[1000:]).equal(members)
    with pytest.raises(ValueError, match="calibrated on probabilities"):
        named(logits)
    two, lone = logits[:, :2], logits[:, 1] - logits[:, 0]
    assert risk.prediction_sets(lone, y == 1, coverage=0.8)(lone).equal(
        risk.prediction_sets(two, y == 1, coverage=0.8)(two)
    )
    with pytest.raises(ValueError, match="kind="):
        risk.prediction_sets(lone, 1.0 * (y == 1), coverage=0.8)


def test_the_picture_of_thresholds_lies_under_the_truth():
    random = np.random.default_rng(0)
    y = random.random(3000) < 0.1
    ax = plot.thresholds(random.normal(size=3000) + 2 * y, y)
    lines = {line.get_label(): line.get_xydata().T for line in ax.lines}
    at, recall = lines["recall, guaranteed"]
    assert (recall <= stats.norm.sf(at, 2)).all() and recall.max() > 0.95
    at, precision = lines["precision, guaranteed"]
    assert (precision <= 1 / (1 + 9 * stats.norm.sf(at) / stats.norm.sf(at, 2))).all() and precision.max() > 0.6
    pyplot.close(ax.figure)


def test_a_cut_at_a_tie_survives_another_dtype_and_printing():
    scores, y = np.array([0.1, 0.7] * 100), np.zeros(200)
    assert not risk.choose_threshold(np.float32([0.1] * 200), y, false_positive_rate=0.1)([0.1]).any()
    chosen = risk.choose_threshold(scores, scores > 0.5, recall=0.9)
    assert f"threshold {chosen.threshold!r}" in repr(chosen.certificate)
    with pytest.raises(ValueError, match="calibrate in the dtype"):
        chosen(scores.astype(np.float32))
    logits = np.random.default_rng(0).normal(size=(200, 3))
    with pytest.raises(ValueError, match="calibrated on logits"):
        risk.prediction_sets(logits, y, coverage=0.8)(special.softmax(logits[:1], 1))
    with pytest.raises(ValueError, match="column for positive=0"):
        risk.choose_threshold(np.c_[scores, 1 - scores], 1 * (scores < 0.5), recall=0.9, positive=0)
