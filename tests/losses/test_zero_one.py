import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import zero_one_loss

from torchlt.losses import ZeroOneLoss

CODINGS = [lambda y: y, lambda y: y.long(), lambda y: y.float(), lambda y: 2 * y.long() - 1, lambda y: 2.0 * y - 1]


@given(st.lists(st.tuples(st.floats(-2, 2, width=32), st.booleans()), min_size=1, max_size=20))
def test_label_coding_changes_nothing(device, rows):
    scores, labels = (torch.tensor(column, device=device) for column in zip(*rows, strict=True))
    expected = pytest.approx(zero_one_loss(labels.cpu(), scores.cpu() > 0.5))
    for code in CODINGS:
        assert ZeroOneLoss(0.5)(scores, code(labels)).item() == expected
        assert ZeroOneLoss()(torch.stack([torch.full_like(scores, 0.5), scores], 1), code(labels)).item() == expected
        for predicted in (CODINGS[0], CODINGS[1], CODINGS[3]):
            assert ZeroOneLoss()(predicted(scores > 0.5), code(labels)).item() == expected


def test_class_scores_with_extra_dimensions(device):
    scores, labels = torch.randn(6, 4, 5, device=device), torch.randint(4, (6, 5), device=device)
    wrong = np.argmax(scores.cpu().numpy(), 1) != labels.cpu().numpy()
    assert (ZeroOneLoss(reduction="none")(scores, labels).cpu().numpy() == wrong).all()
    assert ZeroOneLoss(reduction="sum")(scores.argmax(1), labels) == wrong.sum()


def test_nan_score_is_not_a_decision():
    assert ZeroOneLoss(0.0)(torch.tensor([torch.nan]), torch.tensor([0])).isnan()
    assert ZeroOneLoss()(torch.tensor([[torch.nan, 1.0]]), torch.tensor([0])).isnan()


def test_half_precision_neither_rounds_the_threshold_nor_the_count():
    scores = torch.full((3001,), 0.3, dtype=torch.bfloat16)  # 0.30078
    assert ZeroOneLoss(0.3, reduction="sum")(scores, torch.zeros(3001)) == 3001


@pytest.mark.parametrize(
    ("threshold", "prediction", "target", "message"),
    [
        (None, [0.2, 0.7], [0, 1], "needs a threshold"),
        (0.5, [0.2, 0.7], [1, 2], "class numbers 0 to 1"),
        (0.5, [0.2, 0.7], [-1, 0], "only ±1"),
        (0.5, [0.2, 0.7], [0.0, 0.5], "class numbers"),
        (0.5, [[0.2], [0.7]], [0, 1], r"\(2, 1\).*\(2,\)"),
        (0.5, [[0.2, 0.8]], [1], "leave it out"),
        (None, [[0.2, 0.7, 0.1]], [3], "0 to 2"),
        (None, [0, 1, 1], [-1, 0, 1], "only ±1"),
    ],
)
def test_ambiguous_input_is_refused(threshold, prediction, target, message):
    with pytest.raises(ValueError, match=message):
        ZeroOneLoss(threshold)(torch.tensor(prediction), torch.tensor(target))


def test_traces_give_nan_for_a_bad_label():
    scores, labels = torch.ones(2, 1), torch.tensor([[1], [2]])
    assert torch.vmap(ZeroOneLoss(0.0))(scores, labels).isnan().tolist() == [False, True]
    assert torch.compile(ZeroOneLoss(0.0), fullgraph=True, backend="eager")(scores[0], labels[0]) == 0


@given(st.integers(1, 5), st.integers(0, 99))
def test_top_and_ignored_targets(top, seed):
    generator = torch.Generator().manual_seed(seed)
    scores, labels = torch.randint(3, (9, 5, 2), generator=generator), torch.randint(-1, 5, (9, 2), generator=generator)
    best = np.argsort(-scores.numpy(), 1, kind="stable")[:, :top]
    missed = (best != labels.numpy()[:, None]).all(1)[labels.numpy() != -1]
    assert ZeroOneLoss(ignore_index=-1, top=top)(scores.float(), labels).item() == pytest.approx(missed.mean())
