import contextlib
import errno
import itertools
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.long_runs import jobs
from tests.long_runs.jobs import slow_experiment
from tests.long_runs.test_ranks import assert_same
from torchlt import hypotheses, learners, losses, pacbayes, problems, risk
from torchlt._core.storage import Damaged

STORED = Path(__file__).parent / "stored"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def failing_after(count, error):
    calls = itertools.count()

    def call(*args, **kwargs):
        if next(calls) == count:
            raise error

    return call


def test_an_interrupt_a_full_disk_and_a_damaged_block_lose_nothing_else(tmp_path, monkeypatch):
    with pytest.raises(KeyboardInterrupt):
        slow_experiment(failing_after(12, KeyboardInterrupt), checkpoint=tmp_path)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="space"):
        patch.setattr("os.fsync", failing_after(14, OSError(errno.ENOSPC, "No space left on device")))
        slow_experiment(checkpoint=tmp_path)
    assert len(contents(tmp_path)) == 1 + 11 + 14
    cut, flipped, *_ = sorted(tmp_path.glob("size3*"))
    cut.write_bytes(cut.read_bytes()[:300])
    flipped.write_bytes(flipped.read_bytes().replace(risk.load(flipped)["true"].numpy().tobytes(), bytes(8)))

    fits = []
    assert_same(slow_experiment(lambda: fits.append(0), checkpoint=tmp_path), slow_experiment())
    assert len(fits) == 1 + 5 + 2 + 15  # the first trial, five checks, two damaged blocks, and those that never ran
    assert_same(slow_experiment(checkpoint=tmp_path, sizes=[2, 6], trials=22), slow_experiment(sizes=[2, 6], trials=22))


@pytest.mark.parametrize(
    "change",
    [
        {"seed": 1},
        {"slope": 1.00001},
        {"draws": 11},
        {"loss": lambda prediction, target: (prediction - target).abs()},
        {"problem": problems.LinearGaussian([1.0, 2.0], 1.001)},
        {"problem": problems.Population(jobs.X, jobs.Y), "sizes": [50]},
    ],
    ids=lambda change: next(iter(change)),
)
def test_another_experiment_is_refused(change, tmp_path):
    settings = {"checkpoint": tmp_path, "trials": 2, "loss": lambda prediction, target: (prediction - target) ** 2}
    slow_experiment(**settings)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match="another experiment"):
        slow_experiment(**settings | change)
    assert contents(tmp_path) == before


def test_one_changed_row_or_a_setting_for_large_samples_is_noticed(tmp_path):
    def run(x, batch_size):
        learner = learners.GradientDescent(lambda: torch.nn.Linear(2, 1), jobs.MSE, steps=2, batch_size=batch_size)
        return risk.risk_gap(
            learner, problems.Holdout(x, jobs.Y), jobs.MSE, sizes=[2, 50], trials=2, checkpoint=tmp_path
        )

    assert_same(run(jobs.X, 10), run(jobs.X, 10))
    for arguments in ((jobs.X, 11), (jobs.X + 1e-6 * torch.eye(101, 2), 10)):
        with pytest.raises(ValueError, match="another experiment"):
            run(*arguments)


def test_a_folder_that_has_lost_its_description_is_judged_by_its_blocks(tmp_path):
    expected = slow_experiment(checkpoint=tmp_path)
    (tmp_path / "experiment.npz").write_bytes(b"")
    with pytest.raises(ValueError, match="another experiment"):
        slow_experiment(checkpoint=tmp_path, seed=1)
    assert_same(slow_experiment(checkpoint=tmp_path), expected)
    assert risk.load(tmp_path / "experiment.npz")["settings"]["seed"] == 0


def test_a_change_that_shows_in_small_samples_alone_is_noticed(tmp_path):
    def run(limit):
        learner = learners.Function(lambda x, y: lambda new: y.mean().clamp(-limit, limit).expand(len(new)))
        risk.risk_gap(learner, jobs.LINEAR, jobs.MSE, sizes=[3, 50], trials=30, seed=2, checkpoint=tmp_path)

    run(99)
    with pytest.raises(ValueError, match="another experiment"):
        run(1)


def test_a_sweep_resumes_with_more_trials(tmp_path):
    def run(**settings):
        ridge = lambda strength: learners.LeastSquares(ridge=strength)  # noqa: E731
        return risk.bias_variance_sweep(ridge, [0.1, 9], jobs.LINEAR, jobs.MSE, size=2000, draws=9, **settings)

    run(trials=130, checkpoint=tmp_path)
    assert_same(run(trials=270, checkpoint=tmp_path), run(trials=270))


def test_a_checkpoint_of_version_1_resumes_if_its_draws_are_still_the_same(tmp_path):
    """Its sums are exact, so it comes out the same on any machine."""
    run = partial(risk.rademacher_complexity, hypotheses.Intervals(), range(30), draws=12)
    folder = shutil.copytree(STORED / "signs-checkpoint-1", tmp_path / "copy")
    assert_same(run(checkpoint=folder), run())
    assert contents(folder) == contents(STORED / "signs-checkpoint-1")


def test_other_checkpoints_of_version_1_are_refused_untouched(tmp_path):
    rows, settings = problems.Population(range(9), [0, 0, 1, 0, 1, 1, 1, 0, 1]), {"device": "cpu", "trials": 3}
    least_squares = learners.LeastSquares(ridge=0.1), jobs.LINEAR, jobs.MSE
    for name, run in {
        "uniform-checkpoint-1": partial(risk.uniform_gap, hypotheses.Intervals(), rows, sizes=[1000]),
        "gap-checkpoint-1": partial(risk.risk_gap, *least_squares, sizes=[5]),
        "sweep-checkpoint-1/value0": partial(risk.bias_variance, *least_squares, size=9, draws=4),
    }.items():
        folder = shutil.copytree(STORED / name, tmp_path / name)
        with pytest.raises(ValueError, match="older release"):
            run(checkpoint=folder, **settings)
        assert contents(folder) == contents(STORED / name)


def test_checkpoints_of_version_1_open():
    assert_same(risk.load(STORED / "gap-checkpoint-1"), risk.load(STORED / "gap-checkpoint-1.result"))
    (block,) = (STORED / "uniform-checkpoint-1").glob("size*")
    assert risk.load(block.parent)[1000]["gap"].equal(risk.load(block)["gap"][:12])
    sweep = risk.load(STORED / "sweep-checkpoint-1")
    assert list(sweep) == [0, 1] and sweep[1][9]["trial"].tolist() == [0, 1, 2] and len(sweep[1][9]["sums"]) == 3


def test_a_folder_opens_as_the_result_of_its_finished_trials(tmp_path):
    with pytest.raises(ValueError, match="not a checkpoint folder"):
        risk.load(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        slow_experiment(failing_after(1, KeyboardInterrupt), checkpoint=tmp_path)
    assert risk.load(tmp_path).sizes == () and "size" in repr(risk.load(tmp_path))
    with pytest.raises(KeyboardInterrupt):
        slow_experiment(failing_after(28, KeyboardInterrupt), checkpoint=tmp_path)
    part, whole, few = risk.load(tmp_path), slow_experiment(), slow_experiment(trials=7)
    assert part.finished.sum(1).tolist() == [20, 7] and len(part.to_frame()) == 27 and not part.diverged.any()
    assert part.true[part.finished].equal(whole.true[part.finished]) and "finished trials" in repr(part)
    for summary in (lambda result: result.mean().stderr, lambda result: result.quantile(0.9)):
        torch.testing.assert_close(summary(part), torch.stack([summary(whole)[0], summary(few)[1]]))
    slow_experiment(checkpoint=tmp_path)
    assert_same(risk.load(tmp_path), whole)


def test_a_folder_opens_with_the_longest_run_of_each_block(tmp_path):
    run = partial(risk.risk_gap, learners.LeastSquares(), problems.Holdout(jobs.X, jobs.Y), jobs.MSE, sizes=[9])
    results = [run(trials=trials, device="cpu", checkpoint=tmp_path) for trials in (3, 8, 5)]
    assert_same(risk.load(tmp_path), results[1])


def test_results_of_version_1_load_whole(tmp_path):
    paths = sorted(STORED.glob("*-1.npz"))
    assert len(paths) == 9
    for path in paths:
        result = risk.load(path)
        assert repr(result) + "\n" == path.with_suffix(".txt").read_text(encoding="utf-8")
        result.save(tmp_path / "again")
        assert_same(risk.load(tmp_path / "again"), result)
    assert risk.Certificate.from_json((STORED / "certificate-1.json").read_text()) == risk.load(
        STORED / "Certificate-1.npz"
    )
    posterior = pacbayes.GaussianPosterior(torch.nn.Linear(2, 2))
    posterior.load_state_dict(torch.load(STORED / "posterior-1.pt"))
    assert posterior.certificate.n == 51 and posterior.prior_certificate.upper < 0.3


def test_other_files_are_refused_and_run_no_code(tmp_path):
    np.savez(tmp_path / "pickled.npz", index=np.array([losses.MSELoss()], dtype=object))
    np.savez(tmp_path / "later.npz", index=np.frombuffer(b'{"torchlt": 2}', np.uint8))
    for name, message in (("pickled.npz", "not saved by torchlt"), ("later.npz", "later torchlt")):
        with pytest.raises(ValueError, match=message):
            risk.load(tmp_path / name)


def test_no_flipped_bit_gives_another_result_or_an_obscure_error(tmp_path):
    whole, path = (STORED / "Estimate-1.npz").read_bytes(), tmp_path / "flipped.npz"
    expected = risk.load(STORED / "Estimate-1.npz")
    for place in range(len(whole)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        with contextlib.suppress(Damaged):
            assert_same(risk.load(path), expected)


def test_a_bootstrap_may_go_on_at_another_size(tmp_path):
    run = partial(risk.bias_variance, learners.LeastSquares(), jobs.ROWS, jobs.MSE, trials=30)
    run(size=40, checkpoint=tmp_path)
    assert_same(run(size=80, checkpoint=tmp_path), run(size=80))
