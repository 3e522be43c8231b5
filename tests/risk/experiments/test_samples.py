"""A trial's sample depends on the seed, the size and the trial's number alone."""

import pytest
import torch
from torch import nn

from torchlt import hypotheses, learners, losses, problems, risk

X = torch.linspace(0, 50, 600).sin().view(300, 2)
Y = (X[:, 0] * X[:, 1] > 0.3).double()
PROBLEMS = [problems.LinearGaussian([1.0, 2.0], 1.0), problems.Population(X, Y), problems.Holdout(X, Y)]


class Spy(learners.LeastSquares):
    """Keeps the samples that it gets, in blocks of a chosen size."""

    def __init__(self, trial_bytes):
        super().__init__()
        self.bytes, self.seen = trial_bytes, []

    def trial_bytes(self, x, y, size):
        return self.bytes

    def fit_block(self, x, y, seed):
        self.seen.append(x.clone())
        x.zero_()
        return super().fit_block(x, y, seed)


def samples(problem, trial_bytes, device, sizes=(6,), trials=130, seed=0):
    spy = Spy(trial_bytes)
    risk.risk_gap(spy, problem, losses.MSELoss(), sizes=sizes, trials=trials, seed=seed, device=device, draws=2)
    return torch.cat([x for x in spy.seen if x.shape[1] == 6])


@pytest.mark.parametrize("problem", PROBLEMS)
def test_every_learner_gets_the_same_samples(problem, device):
    expected = samples(problem, 8, device)
    assert len(expected.flatten(1).unique(dim=0)) == 130
    for trial_bytes in (None, 2**23, 2**20):
        assert samples(problem, trial_bytes, device).equal(expected)
    assert samples(problem, 8, device, sizes=(3, 6), trials=7).equal(expected[:7])
    assert not (samples(problem, 8, device, seed=1) == expected).flatten(1).all(1).any()


def test_experiments_on_a_population_share_their_samples(device):
    problem, settings = problems.Population(X[:, 0], Y), {"sizes": [40], "trials": 30, "device": device}
    uniform = risk.uniform_gap(hypotheses.Thresholds(), problem, **settings)
    fitted = risk.risk_gap(learners.ERM(hypotheses.Thresholds()), problem, losses.ZeroOneLoss(), **settings)
    assert (fitted.gap.abs() <= uniform.gap + 1e-12).all()

    settings = {"trials": 30, "device": device}
    terms = risk.bias_variance(learners.LeastSquares(), PROBLEMS[1], losses.MSELoss(), size=200, **settings)
    gap = risk.risk_gap(learners.LeastSquares(), PROBLEMS[1], losses.MSELoss(), sizes=[200], **settings)
    assert float(terms.risk) == pytest.approx(gap.true.mean().item(), rel=1e-6)


def test_three_trials_train_three_networks_and_more_trials_keep_them(device):
    built = []

    def make_model():
        built.append(nn.Sequential(nn.Linear(2, 3), nn.Dropout(0.2), nn.Linear(3, 1)).double())
        return built[-1]

    learner = learners.GradientDescent(make_model, losses.MSELoss(), steps=5, batch_size=4)
    few = risk.risk_gap(learner, PROBLEMS[2], losses.MSELoss(), sizes=[9], trials=3, device=device)
    assert len(built) < 12
    more = risk.risk_gap(learner, PROBLEMS[2], losses.MSELoss(), sizes=[9], trials=40, device=device)
    torch.testing.assert_close(more.true[:, :3], few.true)
