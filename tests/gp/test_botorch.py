"""GPModel against BoTorch's SingleTaskGP with the same kernel, mean, noise and data."""

import copy
import pickle
import subprocess
import sys

import gpytorch
import pytest
import torch
from botorch import acquisition as acq
from botorch.acquisition.analytic import LogNoisyExpectedImprovement, LogProbabilityOfFeasibility
from botorch.acquisition.joint_entropy_search import qJointEntropySearch
from botorch.acquisition.multi_objective import logei
from botorch.acquisition.multi_objective.hypervolume_knowledge_gradient import qHypervolumeKnowledgeGradient
from botorch.acquisition.thompson_sampling import PathwiseThompsonSampling
from botorch.exceptions import UnsupportedError
from botorch.generation import MaxPosteriorSampling
from botorch.models import ModelList, ModelListGP, SingleTaskGP
from botorch.optim import optimize_acqf
from botorch.sampling import ListSampler, SobolQMCNormalSampler
from botorch.utils.multi_objective.box_decompositions import FastNondominatedPartitioning
from torch.testing import assert_close

from torchlt import gp
from torchlt.botorch import GPModel

N, DIM, NOISE = 10, 2, 0.0625
pytestmark = pytest.mark.filterwarnings("ignore::botorch.exceptions.BotorchWarning", "ignore:.*numerical issues")


@pytest.fixture(autouse=True)
def _botorch_settings(monkeypatch):
    """Solves are exact, as after the ``import botorch`` that conftest.py undoes, and no C++ is compiled."""
    monkeypatch.setattr(logei, "_load_attempted", True, raising=False)
    with gpytorch.settings.fast_computations(False, False, False):
        yield


def points(*shape, seed=1, device="cpu"):
    return torch.rand(*shape, DIM, dtype=torch.float64, generator=torch.Generator().manual_seed(seed)).to(device)


def data(columns=1, batch=(), device="cpu"):
    x = points(*batch, N, seed=0, device=device)
    return x, torch.stack([(4 * x[..., 0] + 2 * column).sin() + x[..., 1] for column in range(columns)], -1)


def prior():
    kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.MaternKernel(ard_num_dims=DIM)).double()
    kernel.base_kernel.lengthscale = torch.tensor([0.3, 0.5])
    mean = gpytorch.means.ConstantMean().double()
    mean.constant = 0.25
    return kernel, mean


def single_task(x, y, known=None):
    kernel, mean = prior()
    likelihood = None
    if known is None:
        likelihood = gpytorch.likelihoods.GaussianLikelihood().double()
        likelihood.noise = NOISE
    model = SingleTaskGP(x, y, known, likelihood, kernel, mean, outcome_transform=None)
    model.posterior(x)  # gpytorch conditions only a model that has predicted
    return model


def pair(columns=1, batch=(), known=False, device="cpu"):
    x, y = data(columns, batch, device)
    noise = 0.02 + 0.1 * x[..., 0] if known else NOISE
    kernel, mean = prior()
    ours = gp.GPRegression(x, y, kernel=kernel, mean=mean, noise_variance=noise)
    return GPModel(ours), single_task(x, y, noise[..., None].expand_as(y) if known else None)


def sampler(count=16, seed=0):
    return SobolQMCNormalSampler(torch.Size([count]), seed=seed)


def value_and_slope(make, model, x):
    torch.manual_seed(0)
    x = x.clone().requires_grad_()
    value = make(model)(x)
    return value.detach(), torch.autograd.grad(value.sum(), x)[0]


def assert_same_function(make, models, x, by_differences=False):
    (value, slope), expected = (value_and_slope(make, model, x) for model in models)
    assert slope.any()
    if by_differences:
        direction = points(*x.shape[:-1], seed=9, device=x.device) - 0.5
        above, below = (value_and_slope(make, models[1], x + step * direction)[0] for step in (1e-6, -1e-6))
        slope = (slope * direction).sum((-2, -1))
        expected = (expected[0], (above - below) / 2e-6)
    assert_close((value, slope), expected, rtol=1e-6, atol=1e-6)


def assert_same_posterior(ours, theirs):
    assert_close(ours.mean, theirs.mean)
    assert_close(ours.variance, theirs.variance)
    assert_close(ours.distribution.covariance_matrix, theirs.distribution.covariance_matrix)
    assert_close(sampler()(ours), sampler()(theirs))


def baseline(model):
    return data(device=model.train_targets.device)[0]


def others(model, *shape):
    return points(*shape, seed=2, device=model.train_targets.device)


def noisy_improvement(model, **options):
    return acq.qLogNoisyExpectedImprovement(model, baseline(model), sampler(), **options)


# For these a SingleTaskGP's own gradient is not that of its values.
PARTLY_DETACHED = ("qNIPV", "lookahead")
# Each is given with the number of points in a candidate.
ONE_OUTPUT = {
    "LogEI": (1, lambda m: acq.LogExpectedImprovement(m, 1.0)),
    "EI": (1, lambda m: acq.ExpectedImprovement(m, 1.0)),
    "UCB": (1, lambda m: acq.UpperConfidenceBound(m, 2.0)),
    "PI": (1, lambda m: acq.ProbabilityOfImprovement(m, 1.0)),
    "mean": (1, acq.PosteriorMean),
    "qLogEI": (3, lambda m: acq.qLogExpectedImprovement(m, 1.0, sampler())),
    "qUCB pending": (2, lambda m: acq.qUpperConfidenceBound(m, 2.0, sampler(), X_pending=others(m, 2))),
    "qLogNEI": (2, lambda m: noisy_improvement(m, cache_root=True)),
    "qLogNEI uncached": (2, lambda m: noisy_improvement(m, cache_root=False, X_pending=others(m, 2))),
    "qKG": (2 + 4, lambda m: acq.qKnowledgeGradient(m, 4, sampler(4), X_pending=others(m, 1))),
    "qNIPV": (2, lambda m: acq.qNegIntegratedPosteriorVariance(m, others(m, 70))),
    "lookahead": (1 + 3 + 6, lambda m: acq.qMultiStepLookahead(m, [1, 1], samplers=[sampler(3), sampler(2)])),
    "MES": (1, lambda m: acq.qMaxValueEntropy(m, others(m, 20), num_y_samples=16)),
    "MES pending": (1, lambda m: acq.qMaxValueEntropy(m, others(m, 20), 3, 4, 16, X_pending=others(m, 1) / 2)),
    "GIBBON": (1, lambda m: acq.qLowerBoundMaxValueEntropy(m, others(m, 20), X_pending=others(m, 1) / 2)),
    "proximal": (1, lambda m: acq.ProximalAcquisitionFunction(acq.ExpectedImprovement(m, 1.0), others(m, 1)[0])),
}


@pytest.mark.parametrize("known", [False, True])
@pytest.mark.parametrize("name", ONE_OUTPUT)
def test_acquisition_functions_of_one_output(name, known, device):
    q, make = ONE_OUTPUT[name]
    assert_same_function(make, pair(known=known, device=device), points(3, q, device=device), name in PARTLY_DETACHED)


def test_joint_entropy_search():
    def make(model):
        return qJointEntropySearch(model, others(model, 3), torch.full((3, 1), 2.5, dtype=torch.float64))

    assert_same_function(make, pair(known=True), points(3, 1))


REFERENCE = torch.tensor([-1.0, -1.0], dtype=torch.float64)
WEIGHTS = torch.tensor([1.0, -0.5], dtype=torch.float64)
FIRST = acq.GenericMCObjective(lambda samples, X=None: samples[..., 0])


def scalarised():
    return acq.ScalarizedPosteriorTransform(WEIGHTS, 0.1)


def hypervolume_improvement(model):
    cells = FastNondominatedPartitioning(REFERENCE, data(2)[1])
    return logei.qLogExpectedHypervolumeImprovement(model, REFERENCE, cells, sampler())


def noisy_hypervolume_improvement(model, **options):
    return logei.qLogNoisyExpectedHypervolumeImprovement(model, REFERENCE, data()[0], sampler(8), **options)


def constrained_improvement(model):
    constraints = [lambda samples: samples[..., 1]]
    return acq.qLogNoisyExpectedImprovement(model, data()[0], sampler(), FIRST, constraints=constraints)


TWO_OUTPUTS = {
    "scalarised LogEI": (1, lambda m: acq.LogExpectedImprovement(m, 1.0, scalarised())),
    "scalarised qLogEI": (3, lambda m: acq.qLogExpectedImprovement(m, 1.0, sampler(), None, scalarised())),
    "constrained LogEI": (1, lambda m: acq.analytic.LogConstrainedExpectedImprovement(m, 1.0, 0, {1: (None, 0.5)})),
    "constrained qLogNEI": (2, constrained_improvement),
    "qLogEHVI": (2, hypervolume_improvement),
    "qLogNEHVI": (2, noisy_hypervolume_improvement),
    "qLogNEHVI uncached": (1, lambda m: noisy_hypervolume_improvement(m, cache_root=False, X_pending=points(1) / 2)),
    "qKG": (1 + 4, lambda m: acq.qKnowledgeGradient(m, 4, sampler(4), FIRST, inner_sampler=sampler())),
    "qNIPV": (2, lambda m: acq.qNegIntegratedPosteriorVariance(m, points(5) / 2, None, scalarised())),
}


def lists(kind):
    x, y = data(2)
    columns = y.split(1, -1)
    ours = [
        GPModel(gp.GPRegression(x, column, kernel=kernel, mean=mean, noise_variance=NOISE))
        for column, (kernel, mean) in zip(columns, [prior(), prior()], strict=True)
    ]
    return kind(*ours), kind(*(single_task(x, column) for column in columns))


@pytest.mark.parametrize("form", ["columns", "list"])
@pytest.mark.parametrize("name", TWO_OUTPUTS)
def test_acquisition_functions_of_two_outputs(name, form):
    q, make = TWO_OUTPUTS[name]
    models = pair(2) if form == "columns" else lists(ModelListGP)
    assert_same_function(make, models, points(3, q), name in PARTLY_DETACHED)


def test_a_plain_list_of_models():
    def make(model):
        cells = FastNondominatedPartitioning(REFERENCE, data(2)[1])
        return logei.qLogExpectedHypervolumeImprovement(model, REFERENCE, cells, ListSampler(sampler(), sampler(16, 1)))

    assert_same_function(make, lists(ModelList), points(3, 2))


def test_fantasies_of_some_outputs_of_a_list():
    def make(model):
        mask = torch.tensor([[True, False]])
        return qHypervolumeKnowledgeGradient(model, REFERENCE, num_fantasies=2, num_pareto=2, X_evaluation_mask=mask)

    assert_same_function(make, lists(ModelListGP), points(3, 1 + 4))


def test_a_list_is_conditioned_output_by_output():
    x, y = points(2, 3, seed=3), points(3, seed=4)
    ours, theirs = (model.condition_on_observations(list(x), y) for model in lists(ModelListGP))
    assert_same_posterior(ours.posterior(points(4)), theirs.posterior(points(4)))


@pytest.mark.parametrize("known", [False, True])
@pytest.mark.parametrize(("columns", "batch"), [(1, ()), (2, ()), (1, (3,)), (2, (3,))])
def test_posteriors_noise_and_conditioning(columns, batch, known, device):
    models = pair(columns, batch, known, device)
    x = points(2, *batch, 4, device=device)
    for noise in (False, True, x[..., :columns] / 4):
        assert_same_posterior(*(model.posterior(x, observation_noise=noise) for model in models))

    seen = points(*batch, 3, seed=3, device=device)
    targets = points(2, *batch, 3, seed=4, device=device)[..., :columns]
    options = {"noise": seen[..., :columns] / 4} if known else {}
    ours, theirs = (model.condition_on_observations(seen, targets, **options) for model in models)
    assert ours.batch_shape == theirs.batch_shape == (2, *batch)
    assert_close(ours.train_inputs[0], theirs.train_inputs[0])
    assert_close(ours.train_targets, theirs.train_targets)
    for noise in (False, True):
        assert_same_posterior(*(model.posterior(x, observation_noise=noise) for model in (ours, theirs)))


def test_conditioning_with_its_own_noise_is_a_model_of_all_the_rows():
    (x, y), seen, targets = data(), points(2, seed=3), points(2, seed=4)[:, :1]
    noise = torch.cat([torch.full_like(y, NOISE), seen[:, :1] / 4])
    ours = pair()[0]
    for row in range(2):
        ours = ours.condition_on_observations(seen[row, None], targets[row, None], noise[N + row, None])
    theirs = single_task(torch.cat([x, seen]), torch.cat([y, targets]), noise)
    assert_same_posterior(ours.posterior(points(4)), theirs.posterior(points(4)))


def test_chosen_outputs():
    ours, theirs = pair(3)
    x = points(2, 4)
    assert_same_posterior(ours.posterior(x, [2, 0], True), theirs.posterior(x, [2, 0], True))
    noise = 1 + torch.rand(2, 4, 3, dtype=torch.float64)
    assert_same_posterior(ours.posterior(x, [2, 0], noise), theirs.posterior(x, [2, 0], noise))
    whole = ours.fantasize(points(2, seed=3), sampler(2))
    assert_close(whole.subset_output([2, 1]).posterior(x, [-1]).mean, whole.posterior(x).mean[..., 1:2])


def test_columns_keep_their_own_units_and_noise():
    x, y = data(2)
    model = gp.GPRegression(x, y * torch.tensor([1.0, 1000.0]))
    posterior, prediction = GPModel(model).posterior(points(4), observation_noise=True), model.predict(points(4))
    assert_close(posterior.mean, prediction.mean)
    assert_close(posterior.variance, prediction.observed_variance)
    assert_close(posterior.distribution.variance, prediction.observed_variance)


@pytest.mark.parametrize("unit", [1e-8, 1.0, 1e8])
@pytest.mark.parametrize("columns", [1, 2])
def test_repeated_candidates_get_equal_draws_in_any_units(columns, unit):
    x, y = data(columns)
    model = GPModel(gp.GPRegression(x, unit * y))
    repeated = points(5, 1).repeat(1, 3, 1).requires_grad_()
    posterior = model.posterior(repeated)
    draws = sampler(256)(posterior) / unit
    assert_close(draws, draws[..., :1, :].expand_as(draws), rtol=0, atol=1e-5)
    assert_close(draws.std(0), posterior.variance.sqrt() / unit, rtol=0.05, atol=0)
    assert torch.autograd.grad(draws.sum(), repeated)[0].isfinite().all()


def test_a_model_without_noise_is_asked_about_its_own_rows():
    x, y = data()
    model = GPModel(gp.GPRegression(x, y, noise_variance=torch.zeros(N)))
    assert_close(sampler()(model.posterior(x)), y.expand(16, N, 1), rtol=0, atol=1e-5)
    for q, make in (ONE_OUTPUT[name] for name in ("LogEI", "qLogEI", "qLogNEI", "qKG")):
        assert all(part.isfinite().all() for part in value_and_slope(make, model, x[None, :q]))


@pytest.mark.parametrize(("q", "sequential"), [(1, False), (2, False), (2, True)])
def test_the_optimiser_finds_the_same_candidates(q, sequential):
    bounds = torch.tensor([[0.0, 0.0], [1.0, 1.0]], dtype=torch.float64)
    results = []
    for model in pair():
        torch.manual_seed(0)
        improvement = acq.qLogExpectedImprovement(model, 1.5, sampler())
        options = {"maxiter": 5, "sample_around_best": True}
        results.append(optimize_acqf(improvement, bounds, q, 2, 16, options, sequential=sequential))
    assert_close(*results, rtol=1e-4, atol=1e-4)


def test_thompson_sampling():
    choices = []
    for model in pair():
        torch.manual_seed(0)
        choices.append(MaxPosteriorSampling(model, replacement=False)(points(2, 30), num_samples=3))
    assert_close(*choices)


@pytest.mark.parametrize("name", ["LogEI", "qLogEI", "qLogNEI", "qKG", "MES"])
def test_float32_candidates(name):
    x, y = data()
    model = GPModel(gp.GPRegression(x.float(), y.float()))
    q, function = {
        "LogEI": (1, acq.LogExpectedImprovement(model, 1.5)),
        "qLogEI": (2, acq.qLogExpectedImprovement(model, 1.5, sampler(), acq.LinearMCObjective(torch.ones(1)))),
        "qLogNEI": (2, acq.qLogNoisyExpectedImprovement(model, x.float(), sampler(), prune_baseline=False)),
        "qKG": (1, acq.qKnowledgeGradient(model, 2)),
        "MES": (1, acq.qMaxValueEntropy(model, points(20).float())),
    }[name]
    bounds = torch.tensor([[0.0, 0.0], [1.0, 1.0]])
    candidates, value = optimize_acqf(function, bounds, q, 2, 8, {"maxiter": 3}, retry_on_optimization_warning=False)
    assert candidates.dtype == torch.float32 and value.isfinite()
    single = points(3).float()
    assert_close(model.posterior(single).variance, model.posterior(single.double()).variance.float(), rtol=0, atol=0)


def test_marginals_of_many_points_need_no_joint_covariance():
    model = pair()[0]
    assert model.posterior(points(200_000)).variance.shape == (200_000, 1)


def test_a_prior_is_conditioned_into_a_posterior():
    kernel, mean = prior()
    ours = GPModel(gp.GPRegression(None, None, kernel=kernel, mean=mean, noise_variance=NOISE))
    ours, theirs = ours.condition_on_observations(*data()), single_task(*data())
    assert_same_posterior(ours.posterior(points(4)), theirs.posterior(points(4)))
    assert_close(ours.train_inputs, theirs.train_inputs)


def test_a_classifier_is_a_constraint():
    x = data()[0]
    classifier = gp.GPClassification(x, x[:, 0] > 0.5)
    constraint, candidates = GPModel(classifier), points(5, 1)
    latent = classifier.predict(candidates[:, 0])
    feasible = LogProbabilityOfFeasibility(constraint, {0: (0.0, None)})(candidates)
    assert_close(feasible, torch.special.log_ndtr(latent.mean / latent.variance.sqrt()))
    both = ModelListGP(pair()[0], constraint)
    assert all(part.isfinite().all() for part in value_and_slope(constrained_improvement, both, candidates))
    with pytest.raises(UnsupportedError, match="need Gaussian noise"):
        constraint.posterior(candidates, observation_noise=True)
    with pytest.raises(UnsupportedError, match="need Gaussian noise"):
        constraint.fantasize(candidates, sampler())


def test_the_model_is_left_alone_and_followed():
    x, y = data()
    inner = gp.GPRegression(x, y)
    before = copy.deepcopy(inner.state_dict())
    model = GPModel(inner).eval().float()
    acq.qKnowledgeGradient(model, 2)(points(3, 3).requires_grad_()).sum().backward()
    assert_close(inner.state_dict(), before, rtol=0, atol=0)
    assert inner.training and all(parameter.grad is None for parameter in inner.parameters())

    inner.add_observations(points(1, seed=3), [2.0]).fit(progress=False)
    assert_close(model.posterior(points(4)).mean[:, 0], inner.predict(points(4)).mean)
    assert model.train_inputs[0].shape == (N + 1, DIM)


def test_a_posterior_is_that_of_the_moment_when_it_was_asked_for():
    x, y = data()
    inner, candidates = gp.GPRegression(x, y), points(4).requires_grad_()
    expected = inner.predict(candidates).mean.detach()
    with torch.no_grad():
        posterior = GPModel(inner).posterior(candidates)
        candidates.zero_()
    inner.add_observations(points(1, seed=3), [2.0]).fit(progress=False)
    assert_close(posterior.mean[:, 0], expected)
    assert_close(posterior.distribution.mean, expected)
    assert not posterior.rsample().requires_grad


def test_copies_and_stored_models():
    model = pair()[0].fantasize(points(2, seed=3), sampler(2))
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same_posterior(twin.posterior(points(4)), model.posterior(points(4)))
    x, y = data()
    fitted, fresh = GPModel(gp.GPRegression(x, y).fit(progress=False)), GPModel(gp.GPRegression(x[:5], y[:5]))
    fresh.load_state_dict(fitted.state_dict())
    assert_same_posterior(fresh.posterior(points(4)), fitted.posterior(points(4)))


REFUSALS = {
    "gp.GPRegression or": lambda model: GPModel(model),
    "two classes": lambda model: GPModel(gp.GPClassification(points(6), [0, 1, 2] * 2)),
    "not a `SingleTaskGP`": lambda model: LogNoisyExpectedImprovement(model, points(3)),
    "MaxPosteriorSampling": lambda model: PathwiseThompsonSampling(model)(points(3, 1)),
    "must be a tensor": lambda model: model.posterior(points(3).numpy()),
    r"\(\.\.\., q, 2\)": lambda model: model.posterior(points(3)[:, :1]),
    "unsqueeze": lambda model: pair(batch=(3,))[0].posterior(points(2, 1)),
    "from 0 to 0": lambda model: model.posterior(points(3), output_indices=[1]),
    "must broadcast": lambda model: model.posterior(points(3), observation_noise=torch.ones(3)),
    "not negative": lambda model: model.posterior(points(3), observation_noise=-torch.ones(3, 1)),
    "Y must have shape": lambda model: model.condition_on_observations(points(3), torch.ones(3)),
    "X must be finite": lambda model: model.posterior(torch.nan * points(3)),
    "Y must be finite": lambda model: model.condition_on_observations(points(3), torch.full((3, 1), torch.nan)),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message):
    with pytest.raises((TypeError, ValueError, UnsupportedError), match=message):
        REFUSALS[message](pair()[0])


def test_botorch_is_optional():
    program = "import sys; sys.modules['botorch'] = None; import torchlt.gp; import torchlt.botorch"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "pip install 'torchlt[botorch]'" in result.stderr


def test_other_tests_keep_gpytorchs_defaults():
    assert gpytorch.settings.max_cholesky_size.value() == 800
