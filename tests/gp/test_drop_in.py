import copy
import math
import pickle

import gpytorch
import pytest
import torch
from gpytorch import kernels as K
from gpytorch import likelihoods, priors
from gpytorch.distributions import MultitaskMultivariateNormal
from linear_operator.operators import LowRankRootLinearOperator
from linear_operator.utils.errors import NanError, NotPSDError
from linear_operator.utils.warnings import NumericalWarning
from torch.testing import assert_close

from tests.gp.kernels import data, each_kernel
from torchlt import gp
from torchlt.gp._drop_in import density
from torchlt.gp._inference import dense


class Model(gpytorch.models.ExactGP):
    def __init__(self, x, y, likelihood, kernel, mean=None, features=None):
        super().__init__(x, y, likelihood)
        self.kernel, self.features = kernel, features or torch.nn.Identity()
        self.mean = mean or gpytorch.means.ConstantMean(constant_prior=priors.NormalPrior(1.0, 2.0))

    def forward(self, x):
        x = self.features(x)
        many = isinstance(self.mean, gpytorch.means.MultitaskMean)
        kind = gpytorch.distributions.MultitaskMultivariateNormal if many else gpytorch.distributions.MultivariateNormal
        return kind(self.mean(x), self.kernel(x))


def plain_model(kernel, n=20, dtype=torch.float64):
    return Model(*data(n), likelihoods.GaussianLikelihood(), kernel).to(dtype)


def drop_in(model):
    return gp.ExactMarginalLogLikelihood(model.likelihood, model)


def assert_same_evidence(model, tolerance=1e-7, y=None, arguments=(), leaves=()):
    results = []
    for kind in (gp.ExactMarginalLogLikelihood, gpytorch.mlls.ExactMarginalLogLikelihood):
        with gpytorch.settings.max_cholesky_size(10**6 if results else 1):
            targets = model.train_targets if y is None else y
            value = kind(model.likelihood, model)(model(*model.train_inputs), targets, *arguments)
            total = value.square().sum()
            results.append([value, *torch.autograd.grad(total, [*model.parameters(), *leaves], materialize_grads=True)])
    assert_close(*results, rtol=tolerance, atol=tolerance)


def assert_stands_in(model, tolerance=1e-5):
    assert_same_evidence(model, tolerance)
    (x,) = model.train_inputs
    new = x[..., :5, :] + 0.2
    ours = gp.predict(model, new)
    assert model.training
    with torch.no_grad(), gpytorch.settings.max_cholesky_size(10**6):
        theirs = model.eval()(new)
    assert_close(
        [ours.mean, ours.variance], [theirs.mean, theirs.variance], rtol=tolerance, atol=tolerance, check_dtype=False
    )
    return ours, theirs


@each_kernel
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.usefixtures("either_size")
def test_kernels_with_priors_and_a_network(make_kernel, dtype, device):
    likelihood, (x, y) = likelihoods.GaussianLikelihood(noise_prior=priors.GammaPrior(1.1, 0.5)), data(30)
    model = Model(x.to(dtype), y.to(dtype), likelihood, make_kernel(), features=torch.nn.Linear(3, 3)).to(device, dtype)
    ours, theirs = assert_stands_in(model, 5e-3 if dtype == torch.float32 else 1e-5)
    assert_close(ours.observed_variance, likelihood(theirs).variance, rtol=5e-3, atol=5e-3, check_dtype=False)


@pytest.mark.usefixtures("either_size")
def test_batches_with_fixed_noise():
    (x, y), batch = data(2, 20), torch.Size([2])
    likelihood = likelihoods.FixedNoiseGaussianLikelihood(
        torch.rand(2, 20) + 0.1, learn_additional_noise=True, batch_shape=batch
    )
    kernel = K.ScaleKernel(K.RBFKernel(batch_shape=batch, lengthscale_prior=priors.GammaPrior(3, 6)), batch_shape=batch)
    assert assert_stands_in(Model(x, y, likelihood, kernel).double())[0].noise_variance is None


def test_multitask():
    x, y = data(15)
    mean, kernel = gpytorch.means.MultitaskMean(gpytorch.means.ConstantMean(), 2), K.MultitaskKernel(K.RBFKernel(), 2)
    assert_stands_in(
        Model(x, torch.stack([y, -y], 1), likelihoods.MultitaskGaussianLikelihood(2), kernel, mean).double()
    )


def test_a_column_of_targets_is_refused():
    model = Model(*data(5), likelihoods.GaussianLikelihood(), K.RBFKernel()).double()
    with pytest.raises(ValueError, match=r"\(5, 1\)"):
        gp.ExactMarginalLogLikelihood(model.likelihood, model)(model(*model.train_inputs), model.train_targets[:, None])


@pytest.fixture
def factored(monkeypatch):
    """The size of each matrix that is decomposed, or made for a factor."""
    sizes = []

    def spy(owner, name, size_of):
        original = getattr(owner, name)

        def record(*args, **keywords):
            sizes.append(size_of(*args))
            return original(*args, **keywords)

        monkeypatch.setattr(owner, name, record)

    for name in ("cholesky", "cholesky_ex", "eigh"):
        spy(torch.linalg, name, lambda matrix: matrix.shape[-1])
    spy(dense, "new_matrix", lambda batch_shape, n, *_: n)
    return sizes


@pytest.fixture(params=["small", "large"])
def either_size(request, monkeypatch):
    """Small problems take the plain route, unless they are made to count as large."""
    if request.param == "large":
        monkeypatch.setattr(density, "_MOST_FOR_PLAIN", 0)


class Written(K.Kernel):
    """A user's kernel, given as a function."""

    def __init__(self, function, **modules):
        super().__init__()
        self.function = function
        self.parts = torch.nn.ModuleDict(modules)
        self.calls = 0

    def forward(self, x1, x2, **params):
        self.calls += 1
        return self.function(x1, x2)


def sparse_model(n=20):
    likelihood = likelihoods.GaussianLikelihood()
    kernel = K.InducingPointKernel(K.ScaleKernel(K.RBFKernel()), torch.randn(6, 3), likelihood)
    return Model(*data(n), likelihood, kernel).double()


def task_model(n, **noise):
    x, y = data(n)
    mean = gpytorch.means.MultitaskMean(gpytorch.means.ConstantMean(), 3)
    likelihood = likelihoods.MultitaskGaussianLikelihood(3, **noise)
    return Model(x, torch.stack([y, -y, y**2], 1), likelihood, K.MultitaskKernel(K.RQKernel(), 3), mean).double()


class Independent(Model):
    def __init__(self, n):
        x, y = data(n)
        kernel = K.MaternKernel(batch_shape=torch.Size([2]))
        mean = gpytorch.means.ConstantMean(batch_shape=torch.Size([2]))
        super().__init__(x, torch.stack([y, y**2], 1), likelihoods.MultitaskGaussianLikelihood(2), kernel, mean)
        self.double()

    def forward(self, x):
        return MultitaskMultivariateNormal.from_batch_mvn(super().forward(x))


def sines(a, b):
    return LowRankRootLinearOperator(a.sin()) if torch.equal(a, b) else a.sin() @ b.sin().mT


LOW_RANK = {
    "inducing points": sparse_model,
    "linear": lambda n: plain_model(K.ScaleKernel(K.LinearKernel()), n),
    "random features": lambda n: plain_model(K.ScaleKernel(K.RFFKernel(4, 3)) + K.LinearKernel(), n),
    "a user's": lambda n: plain_model(Written(lambda a, b: sines(a, b)), n),
}


@pytest.mark.parametrize("make_model", LOW_RANK.values(), ids=LOW_RANK)
def test_low_rank_models_get_no_large_factorisation(make_model, device, factored):
    model = make_model(60).to(device)
    drop_in(model)(model(*model.train_inputs), model.train_targets).backward()
    gp.predict(model, torch.randn(40, 3))
    assert max(factored) <= 11
    assert_stands_in(model)


@pytest.mark.parametrize(
    "make_model",
    [task_model, lambda n: task_model(n, rank=2), lambda n: task_model(n, has_task_noise=False), Independent],
    ids=["task noise", "coupled noise", "one noise", "independent"],
)
def test_tasks_are_not_factored_together(make_model, device, factored):
    model = make_model(45).to(device)
    drop_in(model)(model(*model.train_inputs), model.train_targets).backward()
    assert max(factored) == 45
    found, expected = assert_stands_in(model)
    assert_close(found.observed_variance, model.likelihood(expected).variance)


def test_random_features_are_drawn_once():
    model = plain_model(K.RFFKernel(10), dtype=torch.float32)
    assert_same_evidence(model, 1e-4)


@pytest.mark.parametrize("name", ["closure", "identity", "weight norm", "fixed"])
@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_a_kernel_is_called_once_as_it_is(name):
    net = torch.nn.Linear(3, 3)
    normed = torch.nn.utils.weight_norm(torch.nn.Linear(3, 3))
    kernel = {
        "closure": Written(lambda a, b: net(a) @ net(b).mT),
        "identity": Written(lambda a, b: a @ torch.eye(3) @ b.mT),
        "weight norm": Written(lambda a, b: normed(a) @ normed(b).mT, net=normed),
        "fixed": Written(lambda a, b: torch.eye(20) + 1),
    }[name]
    model = plain_model(kernel, dtype=torch.float32)
    assert_same_evidence(model, 1e-4, leaves=list(net.parameters()))
    assert kernel.calls == 2
    if name != "fixed":
        assert_stands_in(model, 1e-3)


def test_a_tensor_in_the_place_of_a_parameter():
    model = plain_model(K.RBFKernel())
    raw = torch.ones(1, 1, dtype=torch.float64, requires_grad=True)
    del model.kernel.raw_lengthscale
    model.kernel.raw_lengthscale = raw
    assert_same_evidence(model, leaves=[raw])


class Loss(torch.nn.Module):
    def __init__(self, model, kind):
        super().__init__()
        self.mll = kind(model.likelihood, model)

    def forward(self):
        return self.mll(self.mll.model(*self.mll.model.train_inputs), self.mll.model.train_targets)


def as_function(model, kind=gp.ExactMarginalLogLikelihood):
    """The evidence as a function of one vector, and a point away from the model's own."""
    loss = Loss(model, kind)
    named = dict(loss.named_parameters())

    def function(point):
        parts = point.split([parameter.numel() for parameter in named.values()])
        values = {name: part.view_as(named[name]) for name, part in zip(named, parts, strict=True)}
        return torch.func.functional_call(loss, values, ())

    return function, torch.nn.utils.parameters_to_vector(named.values()).detach() + 0.3


SMOOTH = {
    "rbf": lambda: plain_model(K.ScaleKernel(K.RBFKernel())),
    "matern": lambda: plain_model(K.MaternKernel(2.5)),
    "rational quadratic": lambda: plain_model(K.RQKernel()),
    "spectral": lambda: plain_model(K.SpectralMixtureKernel(1, ard_num_dims=3)),
    "linear": lambda: plain_model(K.LinearKernel()),
    "product": lambda: plain_model(K.ScaleKernel(K.RBFKernel() + K.RQKernel()) * K.LinearKernel(active_dims=[1])),
    "tasks": lambda: task_model(8),
}


@pytest.mark.parametrize("make_model", SMOOTH.values(), ids=SMOOTH)
@pytest.mark.usefixtures("either_size")
def test_every_way_of_differentiating(make_model):
    model = make_model()
    function, point = as_function(model)
    theirs = as_function(model, gpytorch.mlls.ExactMarginalLogLikelihood)[0]
    jacobian = torch.autograd.functional.jacobian
    gradient = jacobian(theirs, point)
    assert_close(jacobian(function, point), gradient)
    assert_close(jacobian(function, point, vectorize=True), gradient)
    assert_close(torch.func.grad(function)(point), gradient)
    step = 1e-5 * torch.randn_like(point)
    change = (jacobian(theirs, point + step) - jacobian(theirs, point - step)) / 2
    for hessian in (
        torch.autograd.functional.hessian(function, point),
        torch.func.jacrev(torch.func.grad(function))(point),
    ):
        assert_close(hessian @ step, change, rtol=1e-4, atol=1e-11)


def test_a_second_derivative_through_interpolation_is_an_error():
    function, point = as_function(plain_model(K.GridInterpolationKernel(K.RQKernel(), 6, grid_bounds=[(-6, 6)] * 3)))
    with pytest.raises(RuntimeError, match="first derivatives only"):
        torch.autograd.functional.hessian(function, point)


def test_a_second_derivative_that_gpytorch_gets_wrong_is_an_error():
    class Subclass(K.RBFKernel):
        pass

    function, point = as_function(plain_model(Subclass()))
    with pytest.raises(RuntimeError, match="trace_mode"):
        torch.autograd.functional.hessian(function, point)
    with gpytorch.settings.trace_mode():
        assert torch.autograd.gradgradcheck(function, point.requires_grad_())


@pytest.mark.usefixtures("either_size")
def test_failures_are_gpytorchs():
    model = plain_model(Written(lambda a, b: -a @ b.mT))
    with pytest.warns(NumericalWarning), pytest.raises(NotPSDError):
        drop_in(model)(model(*model.train_inputs), model.train_targets)
    model = plain_model(K.RBFKernel())
    model.kernel.raw_lengthscale.data.fill_(math.nan)
    with pytest.raises(NanError):
        drop_in(model)(model(*model.train_inputs), model.train_targets)


@pytest.mark.parametrize("shape", [(), (1,), (4, 20), (3, 1, 20)])
@pytest.mark.parametrize("kernel", [K.RBFKernel, K.LinearKernel])
def test_targets_broadcast(shape, kernel):
    y = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    model = Model(*data(20), likelihoods.GaussianLikelihood(), kernel(), gpytorch.means.ZeroMean()).double()
    assert_same_evidence(model, y=y, leaves=[y])


def test_a_list_of_models():
    models = gpytorch.models.IndependentModelList(plain_model(K.RBFKernel()), sparse_model())
    kinds = (gp.ExactMarginalLogLikelihood, gpytorch.mlls.ExactMarginalLogLikelihood)
    sums = [gpytorch.mlls.SumMarginalLogLikelihood(models.likelihood, models, mll_cls=kind) for kind in kinds]
    assert_close(*(mll(models(*models.train_inputs), models.train_targets) for mll in sums))


@pytest.mark.filterwarnings("ignore::gpytorch.utils.warnings.GPInputWarning")
@pytest.mark.usefixtures("either_size")
def test_noise_from_another_model():
    noise = likelihoods.noise_models.HeteroskedasticNoise(plain_model(K.RBFKernel()))
    model = Model(*data(20), likelihoods.gaussian_likelihood._GaussianLikelihoodBase(noise), K.RBFKernel()).double()
    assert_same_evidence(model, arguments=model.train_inputs)
    new = torch.randn(4, 3, dtype=torch.float64)
    assert_close(gp.predict(model, new).mean, model.eval()(new).mean)


@pytest.mark.usefixtures("either_size")
def test_dirichlet_classification():
    x, y = data(20)
    likelihood = likelihoods.DirichletClassificationLikelihood(
        (y > 0).long(), learn_additional_noise=True, dtype=x.dtype
    )
    mean = gpytorch.means.ConstantMean(batch_shape=torch.Size([2]))
    kernel = K.RBFKernel(batch_shape=torch.Size([2]))
    assert_stands_in(Model(x, likelihood.transformed_targets, likelihood, kernel, mean).double())


@pytest.mark.parametrize("kernel", [K.RBFKernel, K.LinearKernel, lambda: K.PiecewisePolynomialKernel(q=2)])
def test_missing_targets(kernel):
    model = plain_model(kernel())
    model.train_targets[:3] = math.nan
    (x,) = model.train_inputs
    complete = Model(x[3:], model.train_targets[3:], model.likelihood, model.kernel, model.mean)
    with gpytorch.settings.observation_nan_policy("mask"):
        assert_same_evidence(model)
        found = gp.predict(model, x)
    with torch.no_grad():
        expected = complete.eval()(x)
    assert_close([found.mean, found.variance], [expected.mean, expected.variance])
    with pytest.raises(ValueError, match="observation_nan_policy"):
        gp.predict(model, x)


def test_a_model_that_does_more_than_forward():
    class Rescaled(Model):
        def __call__(self, x):
            return super().__call__(x if self.training else x / 10) * 2

    assert_stands_in(Rescaled(*data(20), likelihoods.GaussianLikelihood(), K.RBFKernel()).double())


class ByTask(Independent):
    def forward(self, x):
        lazy = Model.forward(self, x)
        # Indexing a batched kernel would detach its parameters.
        both = type(lazy)(lazy.mean, lazy.lazy_covariance_matrix.evaluate_kernel())
        return MultitaskMultivariateNormal.from_independent_mvns([both[0], both[1]])


@pytest.mark.parametrize("policy", ["ignore", "mask"])
def test_the_order_of_the_tasks_rows_does_not_change_the_density(policy):
    model = Independent(10)
    model.likelihood.task_noises = torch.tensor([0.1, 0.7])
    x, y = model.train_inputs[0], model.train_targets.clone()
    if policy == "mask":
        y[3, 1] = y[4, 0] = torch.nan
    with gpytorch.settings.observation_nan_policy(policy):
        expected = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)(model(x), y)
        model.__class__ = ByTask
        found = drop_in(model)(model(x), y)
    assert_close(found, expected)
    learnt = list(model.parameters())
    assert_close(torch.autograd.grad(found, learnt), torch.autograd.grad(expected, learnt))


def test_tasks_that_are_not_interleaved():
    model = Independent(10)
    new = torch.randn(300, 3, dtype=torch.float64)
    with torch.no_grad():
        expected = model.eval()(new)
    model.__class__ = ByTask
    found = gp.predict(model, new)
    assert_close([found.mean, found.variance], [expected.mean, expected.variance])


def test_it_pickles():
    model = plain_model(K.RBFKernel())
    assert type(pickle.loads(pickle.dumps(drop_in(model)))) is gp.ExactMarginalLogLikelihood


@pytest.fixture
def botorch():
    return pytest.importorskip("botorch")


def botorch_model(botorch, name):
    models = botorch.models
    x, y = data(15)
    x = 10 + 3 * x
    y = 20 + torch.stack([y, 5 * y**2], 1)
    normalize = models.transforms.Normalize(3)
    if name == "one output":
        return models.SingleTaskGP(x, y[:, :1], input_transform=normalize)
    if name == "two outputs":
        return models.SingleTaskGP(x, y, input_transform=normalize)
    if name == "known noise":
        return models.SingleTaskGP(x, y, torch.full_like(y, 0.1), input_transform=normalize)
    if name == "logarithm":
        return models.SingleTaskGP(x, y[:, :1], input_transform=normalize, outcome_transform=models.transforms.Log())
    if name == "kronecker":
        return models.KroneckerMultiTaskGP(x, y, input_transform=normalize)
    return models.MultiTaskGP(torch.cat([x, torch.arange(15)[:, None] % 2], 1), y[:, :1], task_feature=3)


@pytest.mark.filterwarnings("ignore:Data .* is not")
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", ["one output", "two outputs", "known noise", "logarithm", "kronecker", "tasks"])
def test_botorch_posteriors(botorch, name, training):
    model = botorch_model(botorch, name).train(training)
    new = 10 + 5 * torch.randn(2, 4, 3, dtype=torch.float64)
    before = [(module, type(module), dict(vars(module))) for module in model.modules()]
    values = copy.deepcopy(model.state_dict())
    found = gp.predict(model, new)
    for module, kind, state in before:
        assert type(module) is kind
        assert {name: id(value) for name, value in vars(module).items()} == {k: id(v) for k, v in state.items()}
    assert_close(model.state_dict(), values, rtol=0, atol=0)
    expected = model.posterior(new)
    assert_close([found.mean, found.variance], [expected.mean.squeeze(-1), expected.variance.squeeze(-1)])
    if found.noise_variance is not None:
        noisy = model.posterior(new, observation_noise=True)
        assert_close(found.observed_variance, noisy.variance.squeeze(-1))
        assert_close(found.observed_mean, noisy.mean.squeeze(-1))


@pytest.mark.filterwarnings("ignore:Data .* is not")
def test_a_log_normal_prediction_is_not_read_as_gaussian(botorch):
    found = gp.predict(botorch_model(botorch, "logarithm"), torch.full((2, 3), 10.0))
    with pytest.raises(ValueError, match="nonlinear outcome transform"):
        found.interval()
    with pytest.raises(ValueError, match="nonlinear outcome transform"):
        found.log_prob(found.mean)


def test_botorch_fits_and_retries(botorch):
    class FailsOnce(K.RBFKernel):
        calls = 0

        def forward(self, x1, x2, **params):
            self.calls += 1
            return super().forward(x1, x2, **params) * (-1 if self.calls == 1 else 1)

    x, y = data(15)
    model = botorch.models.SingleTaskGP(x.sigmoid(), y[:, None], covar_module=FailsOnce())
    mll = botorch.fit.fit_gpytorch_mll(drop_in(model), warning_handler=lambda _: True)
    assert not mll.training
    assert model.covar_module.calls > 2
