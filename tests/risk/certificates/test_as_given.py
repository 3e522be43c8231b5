"""A model and its data are run as their user would run them, and left as they were."""

import threading
import tracemalloc
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset, get_worker_info

from torchlt import learners, losses, pacbayes, problems, risk

ERRORS = losses.ZeroOneLoss()


def simulated():
    yield torch.randn(200, 50), torch.rand(200) < 0.5


def test_a_stream_advances_so_that_a_chosen_rule_meets_new_rows():
    rules = [lambda x, column=column: x[:, column] > 0 for column in range(50)]
    winners = (rules[risk.select(rules, simulated(), ERRORS).index] for _ in range(40))
    failures = sum(risk.certify(winner, simulated(), ERRORS).upper < 0.5 for winner in winners)
    assert stats.binom.sf(failures - 1, 40, 0.05) > 1e-3


@pytest.mark.parametrize(
    "call",
    [
        lambda net, data: risk.empirical_risk(net, data, ERRORS),
        lambda net, data: pacbayes.certify(pacbayes.GaussianPosterior(net), data, passes=1),
        lambda net, data: pacbayes.fit(lambda: net, data, passes=1, epochs=0, prior_epochs=0),
    ],
)
def test_generators_end_where_the_users_own_loop_leaves_them(call):
    net = nn.Linear(50, 2)
    with torch.random.fork_rng():
        list(simulated())
        expected = torch.get_rng_state()
    call(net, simulated())
    assert torch.get_rng_state().equal(expected)


@pytest.mark.parametrize("dtype", [torch.float64, torch.int64])
@pytest.mark.parametrize("loss", [losses.LargeDeviationLoss(10), lambda p, y: (p - y).abs() > 10])
def test_targets_are_not_rounded(dtype, loss):
    times = (1.7e9 + 120 * torch.rand(2000, dtype=torch.float64) - 60).to(dtype)
    found = risk.certify(lambda t: torch.full((len(t),), 1.7e9), (times, times), loss, loss_range=(0, 1))
    assert found.empirical == ((times.double() - 1.7e9).abs() > 10).double().mean()


def test_a_loss_that_needs_float32_gets_it_if_nothing_is_lost():
    x, mixing = np.random.default_rng(0).normal(size=(9, 2)), torch.eye(2)
    mean = risk.empirical_risk(nn.Identity(), (x.astype(np.float32), x + 1), lambda p, y: ((p - y) @ mixing).abs())
    assert float(mean) == pytest.approx(1)


class Scaling(nn.Linear):
    def forward(self, x):
        return super().forward(x / 255 if x.dtype == torch.uint8 else x)


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(functional.one_hot(torch.arange(4000) % 2).bfloat16())

    def forward(self, x):
        return functional.embedding(x.long(), self.table)


def test_inputs_are_cast_only_if_the_model_cannot_take_them(device):
    model, pixels = Scaling(3, 4, device=device), torch.randint(256, (300, 3), dtype=torch.uint8)
    y = model(pixels.to(device)).argmax(1)
    for x in (pixels, pixels.numpy(), pixels.numpy() / 255):
        assert risk.certify(model, (x, y), ERRORS).empirical == 0
    ids = torch.arange(4000)
    assert risk.certify(Lookup().to(device), (ids, ids % 2), ERRORS).empirical == 0


def test_training_casts_by_the_same_rule():
    pixels = torch.randint(256, (2, 30, 3), dtype=torch.uint8)
    learners_ = [learners.GradientDescent(lambda: Scaling(3, 1), nn.MSELoss(), steps=5) for _ in range(2)]
    raw, scaled = (each.fit(x, torch.ones(2, 30))(x) for each, x in zip(learners_, (pixels, pixels / 255), strict=True))
    torch.testing.assert_close(raw, scaled)


def test_a_model_that_writes_to_its_inputs_changes_no_data():
    class Centring(nn.Linear):
        def forward(self, x):
            return super().forward(x.sub_(1))

    model, x = Centring(2, 1), np.ones((5, 2))
    expected = model.bias.item() ** 2
    for data in ((x, np.zeros(5)), [(torch.from_numpy(x), torch.zeros(5))]):
        assert float(risk.empirical_risk(model, data, nn.MSELoss())) == pytest.approx(expected) and (x == 1).all()


Pair = namedtuple("Pair", "a b")
A, B = torch.linspace(-1, 1, 12)[:, None], torch.linspace(3, -2, 12)[:, None]
Y = torch.arange(12) % 2


@pytest.mark.parametrize("batch_size", [2, 5])
@pytest.mark.parametrize(
    ("model", "row", "picks"),
    [
        (lambda a, b: a + b, lambda a, b, y: (a, b, y), {}),
        (lambda a, b: a + b, lambda a, b, y: ((a, b), y), {}),
        (lambda pair: pair.a + pair.b, lambda a, b, y: (Pair(a, b), y), {}),
        (lambda a, b: (a, a + b), lambda a, b, y: (y, a, b), {"target": 0, "output": 1}),
        (
            lambda a, b: {"sum": a + b, "a": a},
            lambda a, b, y: {"b": b, "label": y, "a": a, "id": "x"},
            {"output": "sum"},
        ),
        (lambda batch: batch["a"] + batch["b"], lambda a, b, y: ({"a": a, "b": b}, y), {}),
        (lambda a, more: a + more["b"][0], lambda a, b, y: {"a": a, "more": {"b": (b,)}, "y": y}, {"target": "y"}),
        (lambda texts: [float(text) for text in texts], lambda a, b, y: (str((a + b).item()), y), {}),
        (None, lambda a, b, y: (a + b, y), {}),
    ],
)
def test_batches_of_any_structure(model, row, picks, batch_size):
    loader = DataLoader([row(*parts) for parts in zip(A, B, Y, strict=True)], batch_size)
    found = risk.certify(model, loader, losses.ZeroOneLoss(0.0), **picks)
    assert (found.n, found.empirical) == (12, ((A + B > 0)[:, 0] != Y).double().mean())


def test_unclear_batches_and_outputs_name_their_keyword():
    for model, data, message in (
        (lambda x: (x, x), (A, Y), "output="),
        (lambda x: {"p": x, "q": x}, (A, Y), r"\['p', 'q'\].*output="),
        (lambda x: x, [{"x": A, "y": Y}], "target="),
        (lambda x: x, (A, ["no", "yes"] * 6), "does not list its classes"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            risk.certify(model, data, losses.ZeroOneLoss(0.0))


def test_groups_give_an_error_over_groups():
    values = torch.randn(30, dtype=torch.float64)
    rows = {"x": values.repeat(4), "label": torch.zeros(120), "patient": list(range(30)) * 4}
    mean = risk.empirical_risk(None, rows, lambda p, y: p, groups="patient", batch_size=7)
    assert (mean.n, float(mean), mean.stderr.item()) == pytest.approx((30, values.mean().item(), stats.sem(values)))


def test_no_answer_and_sets_of_answers_are_not_decisions():
    zeros = torch.zeros(100)
    for data in ((torch.full((100,), -1), zeros), [(torch.tensor([label] * 100), zeros) for label in (1, -1, 0)]):
        with pytest.raises(ValueError, match=r"−1|only ±1"):
            risk.certify(None, data, ERRORS)
    assert "−1 means class 0" in repr(risk.certify(None, (torch.tensor([-1, 1]), torch.tensor([0, 1])), ERRORS))
    with pytest.raises(ValueError, match="sets"):
        risk.certify(None, (torch.ones(100, 10, dtype=torch.bool), torch.arange(100) % 10), ERRORS)


class Shuffled(IterableDataset):
    def __init__(self, values, share=1.0, sharded=False):
        self.values, self.share, self.sharded = values, share, sharded

    def __iter__(self):
        worker = get_worker_info()
        values = self.values[worker.id :: worker.num_workers] if self.sharded else self.values
        return ((value, 0) for value in values[torch.randperm(len(values))[: int(self.share * len(values))]])


def test_workers_that_repeat_one_another_are_refused_and_equal_rows_are_not():
    for data in (Shuffled(torch.arange(101)), Shuffled(torch.arange(101), 0.7), Shuffled(torch.arange(101) % 3)):
        with pytest.raises(ValueError, match="workers"):
            risk.certify(lambda x: x < 5, DataLoader(data, 8, num_workers=2), ERRORS)
    coarse = Shuffled(torch.randint(40, (301,)), sharded=True)
    assert risk.certify(lambda x: x < 5, DataLoader(coarse, 8, num_workers=2, drop_last=True), ERRORS).n == 301


def test_sorted_rows_are_not_cut_short():
    rows = TensorDataset(torch.arange(1000), torch.zeros(1000))
    loader = DataLoader(rows, 128, drop_last=True)
    assert risk.certify(lambda x: x >= 900, loader, ERRORS).empirical == 0.1 and len(list(loader)) == 7
    shards = [
        DataLoader(rows, 128, sampler=DistributedSampler(rows, 7, rank, False, drop_last=True)) for rank in range(7)
    ]
    assert sum(risk.certify(lambda x: x >= 900, shard, ERRORS).n for shard in shards) == 1000


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(3, 16), nn.BatchNorm1d(16), nn.Linear(16, 4)

    def forward(self, x):
        return self.last(functional.dropout(self.norm(self.first(x)), 0.5, self.training))

    def predict(self, x):
        return self.forward(x)


def labelled_by(net, rows=50):
    x = torch.randn(rows, 3)
    y = net.eval()(x).argmax(1)
    net.train()
    return x, y


def test_a_module_behind_a_function_is_in_eval_mode():
    net = Net()
    holder = {"nets": [net]}
    assert risk.certify(lambda x: holder["nets"][0].predict(x), labelled_by(net), ERRORS).empirical == 0
    assert net.training and net.norm.training and net.norm.num_batches_tracked == 0


def test_a_thread_that_finishes_first_does_not_end_anothers_eval_mode():
    net, started, finished = Net(), threading.Event(), threading.Event()
    data = labelled_by(net)

    def quick():
        yield data
        assert started.wait(20)

    def slow():
        started.set()
        assert finished.wait(20)
        yield data

    with ThreadPoolExecutor(2) as pool:
        first, second = (pool.submit(risk.certify, net, stream, ERRORS) for stream in (quick(), slow()))
        first.add_done_callback(lambda _: finished.set())
        assert first.result().empirical == second.result().empirical == 0
    assert net.training and net.norm.training and net.norm.num_batches_tracked == 0


def test_threads_keep_their_seeds_and_a_learner_may_wait_for_threads_of_its_own():
    problem = problems.LinearGaussian([1.0], 1.0)

    def run(seed, fit=lambda x, y: lambda new: new[:, 0] + torch.randn(()), trials=40):
        return risk.risk_gap(
            learners.Function(fit), problem, nn.MSELoss(), sizes=[4], trials=trials, seed=seed, draws=9
        ).true

    with ThreadPoolExecutor(2) as pool:
        assert all(map(torch.equal, pool.map(run, range(2)), [run(0), run(1)]))

        def in_a_thread(x, y):
            fits = pool.submit(learners.LeastSquares().fit, x[None], y[None]).result()
            return lambda new: fits.on_shared(new)[0]

        assert run(0, in_a_thread, 1).isfinite()


@pytest.mark.parametrize(
    "prepare",
    [
        lambda net, x: torch.export.export(net, (x,)).module(),
        lambda net, x: torch.export.export(net, (x[:8],)).module(),
        lambda net, x: torch.jit.freeze(torch.jit.script(net)),
        lambda net, x: torch.jit.script(net).train(),
        lambda net, x: torch.jit.trace(net, x),
        lambda net, x: torch.compile(net.train(), backend="eager", fullgraph=True),
        lambda net, x: lambda rows, fast=torch.compile(net.train(), backend="eager", fullgraph=True): fast(rows),  # noqa: B008
    ],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_exported_scripted_frozen_and_compiled_modules(prepare):
    net = Net()
    x, y = labelled_by(net)
    model = prepare(net.eval(), x)
    for data in ((x.double(), y), DataLoader(TensorDataset(x, y), 16)):
        assert risk.certify(model, data, ERRORS).empirical == float(risk.empirical_risk(model, data, ERRORS)) == 0


@pytest.mark.filterwarnings("ignore")
def test_a_graph_made_in_training_mode_is_refused():
    x = torch.randn(8, 3)
    for model in (torch.export.export(Net(), (x,)).module(), torch.jit.trace(Net(), x, check_trace=False)):
        with pytest.raises(ValueError, match="training mode"):
            risk.certify(model, (x, torch.zeros(8)), ERRORS)


def test_calls_are_sized_by_outputs_and_activations(tmp_path):
    lengths = []

    class Wide(nn.Embedding):
        def forward(self, ids):
            lengths.append(len(ids))
            return super().forward(ids).repeat(1, 1, 2**14).mean((1, 2))  # 8 MB for each row

    np.save(tmp_path / "ids", np.zeros((100, 128), np.int32))
    mean = risk.empirical_risk(Wide(1, 1), (np.load(tmp_path / "ids.npy", mmap_mode="r"), np.zeros(100)), nn.MSELoss())
    assert mean.n == 100 and max(lengths) <= 16 and mean.value.requires_grad


def test_a_memory_mapped_array_is_read_a_batch_at_a_time(tmp_path):
    np.save(tmp_path / "x", np.zeros((2**14, 2**10), np.float32))
    x = np.load(tmp_path / "x.npy", mmap_mode="r")
    tracemalloc.start()
    risk.certify(lambda rows: rows[:, 0] > 0, (x, np.zeros(len(x))), ERRORS)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 3
