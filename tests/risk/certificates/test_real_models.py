"""Models and loaders of other libraries, against calling them directly."""

import numpy as np
import pandas
import polars
import pytest
import scipy.sparse
import torch
import transformers
import xgboost
from accelerate.data_loader import prepare_data_loader
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset, WeightedRandomSampler

from torchlt import losses, pacbayes, risk

ERRORS = losses.ZeroOneLoss()
BERT = {"vocab_size": 30, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}


def documents(count=40):
    return [torch.randint(1, 30, (2 + row % 6,)) for row in range(count)]


def padded(ids, **others):
    ids = nn.utils.rnn.pad_sequence(ids, batch_first=True)
    return transformers.BatchEncoding({"input_ids": ids, "attention_mask": (ids > 0).long(), **others})


def classifier():
    config = transformers.BertConfig(**BERT, id2label={0: "sad", 1: "glad"}, initializer_range=1.0)
    return transformers.BertForSequenceClassification(config)


def test_a_transformers_classifier_needs_no_adapter(device):
    model, texts, y = classifier().to(device), documents(), torch.randint(2, (40,))
    loader = DataLoader(range(40), 7, collate_fn=lambda rows: padded([texts[row] for row in rows], labels=y[rows]))
    found, mean = risk.certify(model, loader, ERRORS), risk.empirical_risk(model, loader, nn.CrossEntropyLoss())
    assert model.training
    direct = model.eval()(**padded(texts, labels=y).to(device))
    errors = (direct.logits.argmax(1).cpu() != y).double().mean().item()
    assert (found.n, found.empirical) == (40, errors) and float(mean) == pytest.approx(direct.loss.item(), rel=1e-4)
    assert (
        risk.certify(None, (direct.logits, y), ERRORS) == risk.certify(None, [{**direct, "label": y}], ERRORS) == found
    )
    named = dict(padded(texts), mood=[("sad", "glad")[label] for label in y])
    assert risk.certify(model, named, ERRORS, target="mood") == found


def test_a_language_models_tokens_count_by_document():
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=30, n_embd=8, n_layer=1, n_head=2))
    texts = documents()
    loader = DataLoader(texts, 7, collate_fn=padded)
    picks = {
        "target": lambda batch: batch["input_ids"][:, 1:].masked_fill(batch["attention_mask"][:, 1:] == 0, -100),
        "output": lambda output: output.logits[:, :-1],
    }
    mean = risk.empirical_risk(model, loader, nn.CrossEntropyLoss(), **picks)
    found = risk.certify(model, loader, losses.ZeroOneLoss(ignore_index=-100, top=5), **picks)

    scores = [model.eval()(ids[None]).logits[0, :-1].detach() for ids in texts]
    sums = np.array(
        [functional.cross_entropy(s, ids[1:], reduction="sum") for s, ids in zip(scores, texts, strict=True)]
    )
    counts = np.array([len(ids) - 1 for ids in texts])
    ratio = sums.sum() / counts.sum()
    assert (mean.n, float(mean)) == (40, pytest.approx(ratio, rel=1e-5))
    assert mean.stderr.item() == pytest.approx((sums - ratio * counts).std(ddof=1) / 40**0.5 / counts.mean(), rel=1e-2)
    misses = [(s.topk(5).indices != ids[1:, None]).all(1).double().mean() for s, ids in zip(scores, texts, strict=True)]
    assert (found.n, found.method, found.empirical) == (40, "mixture", pytest.approx(np.mean(misses)))
    with pytest.raises(ValueError, match="for the next"):
        risk.empirical_risk(model, [padded(texts, labels=padded(texts).input_ids)], nn.CrossEntropyLoss())


def test_a_token_classifier_with_as_many_tokens_as_classes():
    model = transformers.BertForTokenClassification(transformers.BertConfig(**BERT, num_labels=3)).eval()
    batches = [{"input_ids": torch.randint(30, (5, n)), "labels": torch.randint(3, (5, n))} for n in (3, 4)]
    expected = sum(model(**batch).loss.item() * batch["labels"].numel() for batch in batches) / 35
    assert float(risk.empirical_risk(model, batches, nn.CrossEntropyLoss())) == pytest.approx(expected)


def test_pac_bayes_on_a_transformer_with_labels_as_text():
    data = dict(padded(documents(24)), label=["sad", "glad"] * 12)
    model = pacbayes.fit(classifier, data, prior_epochs=1, epochs=1, passes=1, device="cpu")
    assert model.certificate.n == model.prior_certificate.n == 12 and model.classes == ["glad", "sad"]
    assert model(input_ids=data["input_ids"][:3]).shape == (3, 2)
    with pytest.raises(ValueError, match="trained the prior"):
        pacbayes.certify(model, data)


@pytest.mark.parametrize("library", [pandas, polars])
def test_a_pipeline_gets_its_frame_and_its_labels(library):
    generator = np.random.default_rng(0)
    columns = {"city": generator.choice(["Oslo", "Rome"], 60).tolist(), "age": generator.normal(size=60)}
    frame = library.DataFrame(columns | {"fate": generator.choice(["left", "stayed", "asked"], 60).tolist()})
    x, y = frame[["city", "age"]], frame["fate"]
    model = make_pipeline(
        make_column_transformer((OneHotEncoder(), ["city"]), remainder="passthrough"), LogisticRegression()
    )
    model.fit(x, y)
    expected = pytest.approx(1 - model.score(x, y))
    assert risk.certify(model, (x, y), ERRORS, batch_size=7).empirical == expected
    assert risk.certify(model.predict_proba, frame, ERRORS, target="fate").empirical == expected
    mean = risk.empirical_risk(model.predict_log_proba, (x, y), nn.NLLLoss())
    assert float(mean) == pytest.approx(log_loss(y, model.predict_proba(x)))
    with pytest.raises(TypeError, match="column 'city'"):
        risk.certify(nn.Linear(2, 3), (x, np.zeros(60)), ERRORS)


def test_text_sparse_matrices_and_classes_that_start_at_one():
    texts, y = ["good film", "bad film", "good", "so bad", "film"] * 4, np.array([1, 2, 1, 3, 2] * 4)
    words = CountVectorizer().fit_transform(texts)
    for model, x in (
        (make_pipeline(CountVectorizer(), LogisticRegression(C=0.1)), texts),
        (LogisticRegression(C=0.1), words),
    ):
        expected = pytest.approx(1 - model.fit(x, y).score(x, y))
        assert all(risk.certify(call, (x, y), ERRORS).empirical == expected for call in (model, model.predict_proba))
    layer = nn.Linear(words.shape[1], 4)
    assert risk.certify(layer, (scipy.sparse.coo_array(words), y), ERRORS) == risk.certify(
        layer, (words.toarray(), y), ERRORS
    )


def test_xgboost_with_categories_and_gaps():
    frame = pandas.DataFrame({"kind": pandas.Categorical(list("abc") * 20), "size": [1.0, np.nan, 3.0, 4.0] * 15})
    y = np.arange(60) % 5 < 2
    model = xgboost.XGBClassifier(n_estimators=3, enable_categorical=True, n_jobs=1).fit(frame, y)
    assert risk.certify(model, (frame, y), ERRORS).empirical == pytest.approx(1 - model.score(frame, y))


ROWS = TensorDataset(torch.arange(101), torch.zeros(101))


def last_five(x):
    return x >= 96


@pytest.mark.parametrize("settings", [{}, {"drop_last": True}])
@pytest.mark.parametrize("split", [False, True])
def test_accelerates_shards_hold_each_row_once(settings, split):
    shards = [
        prepare_data_loader(DataLoader(ROWS, 12, **settings), None, 3, rank, split, dispatch_batches=False)
        for rank in range(3)
    ]
    found = [risk.certify(last_five, shard, ERRORS) for shard in shards]
    assert sum(one.n for one in found) == 101 and sum(round(one.n * one.empirical) for one in found) == 5
    assert shards[0].batch_sampler.even_batches


def test_groups_follow_a_prepared_loader():
    loader = prepare_data_loader(DataLoader(ROWS, 8, shuffle=True), num_processes=1, process_index=0)
    labels = torch.arange(101) // 8
    assert risk.certify(last_five, loader, ERRORS, groups=labels) == risk.certify(
        last_five, ROWS.tensors, ERRORS, groups=labels
    )


class SamplerAsDataset:
    """With the next class, the way in which Lightning shards any sampler."""

    def __init__(self, sampler):
        self._sampler = sampler

    def __len__(self):
        return len(self._sampler)


class ShardedSampler(DistributedSampler):
    def __iter__(self):
        rows = list(self.dataset._sampler)
        return (rows[place] for place in super().__iter__())


def test_wrappers_do_not_hide_weights():
    weighted = WeightedRandomSampler(torch.arange(101.0, 0, -1), 50, replacement=False)
    loaders = [prepare_data_loader(DataLoader(ROWS, 8, sampler=weighted), None, ranks, 0) for ranks in (1, 2)]
    loaders.append(DataLoader(ROWS, 8, sampler=ShardedSampler(SamplerAsDataset(weighted), 2, 0)))
    for loader in loaders:
        with pytest.raises(ValueError, match="changes the distribution"):
            risk.certify(last_five, loader, ERRORS)
