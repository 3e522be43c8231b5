"""the Laplace approximation in float64, Matérn-5/2 with 8 lengthscales; then default fits, on half of each data set."""

import warnings
from functools import partial

import gpytorch
import numpy as np
import torch
from sklearn import datasets, metrics
from sklearn.gaussian_process import GaussianProcessClassifier
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, Matern
from sklearn.model_selection import train_test_split

from benchmarks.gp_regression import START, make_data, matern, same_evidence, time_memory, with_gradient
from benchmarks.harness import Once, at_least, compare, product_floor, report, time_once
from torchlt import gp


def labelled(n, device):
    x, y = make_data(n, device)
    noise = torch.randn(n, generator=torch.Generator().manual_seed(1)).to(y)
    return x, y + 0.3 * noise > y.median()


def scikit_learn(x, y, **options):
    kernel = ConstantKernel(START) * Matern([START] * 8, nu=2.5)
    return GaussianProcessClassifier(kernel, **options).fit(x.cpu().numpy(), y.cpu().numpy())


@torch.no_grad()
def plain_newton(x, y):
    """Rasmussen and Williams's algorithm 3.1, and the inverse that a gradient would need, but no gradient."""
    prior, f, last = matern().to(x)(x).to_dense(), torch.zeros_like(x[:, 0]), -torch.inf
    while True:
        root = (f.sigmoid() * (-f).sigmoid()).sqrt()
        lower = torch.linalg.cholesky(torch.eye(len(x)).to(x) + root[:, None] * prior * root)
        b = root.square() * f + y.double() - f.sigmoid()
        a = b - root * torch.cholesky_solve((root * (prior @ b))[:, None], lower)[:, 0]
        f = prior @ a
        value = torch.nn.functional.logsigmoid(f * (2 * y - 1)).sum() - a @ f / 2 - lower.diagonal().log().sum()
        if abs(value - last) < 1e-6:
            return value.item(), torch.cholesky_inverse(lower).shape
        last = value


class Variational(gpytorch.models.ApproximateGP):
    def __init__(self, inducing, batch):
        values = gpytorch.variational.CholeskyVariationalDistribution(len(inducing), batch_shape=batch)
        strategy = gpytorch.variational.VariationalStrategy(self, inducing, values, learn_inducing_locations=False)
        super().__init__(
            gpytorch.variational.IndependentMultitaskVariationalStrategy(strategy, batch[0]) if batch else strategy
        )
        self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel())
        self.kernel.base_kernel.lengthscale = inducing.shape[1] ** 0.5

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(torch.zeros_like(x[..., 0]), self.kernel(x))


def variational(x, y, new):
    """100 inducing points and 100 Adam steps."""
    x, y, new, classes = torch.tensor(x).float(), torch.tensor(y), torch.tensor(new).float(), int(y.max()) + 1
    softmax = gpytorch.likelihoods.SoftmaxLikelihood(num_classes=classes, mixing_weights=False)
    likelihood = softmax if classes > 2 else gpytorch.likelihoods.BernoulliLikelihood()
    model = Variational(x[:100], torch.Size([classes] * (classes > 2)))
    bound, optimizer = (
        gpytorch.mlls.VariationalELBO(likelihood, model, len(x)),
        torch.optim.Adam(model.parameters(), 0.1),
    )
    for _ in range(100):
        optimizer.zero_grad()
        (-bound(model(x), y)).backward()
        optimizer.step()
    with torch.no_grad(), gpytorch.settings.num_likelihood_samples(256):
        chances = likelihood(model.eval()(new)).probs.double()
    return (torch.nn.functional.normalize(chances.mean(0), 1) if classes > 2 else chances).numpy()


def our_step(x, y):
    model = gp.GPClassification(x, y, kernel=matern())
    return lambda: with_gradient(model.log_evidence(), model)


def time_evidence(n, device, peer_once=False):
    x, y = labelled(n, device)
    fitted = scikit_learn(x, y, optimizer=None)
    theirs = partial(fitted.log_marginal_likelihood, fitted.kernel_.theta, eval_gradient=True)
    peers = {
        "scikit-learn": Once(theirs) if peer_once else theirs,
        "plain torch Newton, no gradient": partial(plain_newton, x, y),
    }
    floor = product_floor(n**3, device)
    return compare(f"evidence and gradient, n = {n:,}", device, our_step(x, y), peers, same_evidence, floor, rounds=3)


def time_real_data(name, device):
    inputs, labels = getattr(datasets, f"load_{name}")(return_X_y=True)
    x, new, y, truth = train_test_split(inputs, labels, test_size=0.5, random_state=0, stratify=labels)
    # The peers have one lengthscale and need scaled inputs. Ours gets them as they are.
    centre, scale = x.mean(0), np.full(64, 8.0) if name == "digits" else x.std(0)
    scaled, new_scaled = (x - centre) / scale, (new - centre) / scale
    contenders = {
        "ours": lambda: (
            gp.GPClassification(torch.tensor(x, device=device), y)
            .fit(progress=False)
            .predict(new)
            .probabilities.cpu()
            .numpy()
        ),
        "scikit-learn": lambda: (
            GaussianProcessClassifier(1.0 * RBF(x.shape[1] ** 0.5)).fit(scaled, y).predict_proba(new_scaled)
        ),
        "gpytorch, variational": partial(variational, scaled, y, new_scaled),
    }
    results = {}
    for contender, work in contenders.items():
        answers = []
        seconds = time_once(lambda work=work, answers=answers: answers.append(work()), device)
        guesses = answers[0].argmax(1) if answers[0].ndim > 1 else answers[0] > 0.5
        results[contender] = (
            seconds,
            f"log loss {metrics.log_loss(truth, answers[0]):.3f}, {np.mean(guesses == truth):.1%} right",
        )
    seconds, quality = results.pop("ours")
    for contender, (theirs, their_quality) in results.items():
        report(f"{name.replace('_', ' ')}: {quality}", seconds, f"{contender}: {their_quality}", theirs)


def run(device):
    warnings.simplefilter("ignore")  # scikit-learn's, about hyperparameters at their bounds
    on_card = device.type == "cuda"
    for n in (300, 4000 if on_card else 2000):
        time_evidence(n, device)
    for n in (16_384, 50_000) if on_card else (4000,):
        time_memory(gp.GPClassification(*labelled(n, device), kernel=matern()), device)

    (x, y), optima = labelled(2000 if on_card else 1000, device), []
    ours = time_once(
        lambda: optima.append(gp.GPClassification(x, y, kernel=matern()).fit(progress=False).report), device
    )
    theirs = time_once(lambda: optima.append(scikit_learn(x, y).log_marginal_likelihood_value_), device)
    lead = optima[0].log_evidence.item() - optima[1]
    assert lead > -0.5
    report(
        f"whole fit, n = {len(x):,}: {optima[0].evaluations} full evaluations, {lead:+.2f} nats",
        ours,
        "scikit-learn",
        theirs,
    )
    for name in ("breast_cancer", "wine", "digits"):
        time_real_data(name, device)


def evidence_target(device, small):
    n = 200 if small else 4000
    # Ours first and alone, which leaves a figure if scikit-learn runs out of time.
    step = our_step(*labelled(n, device))
    step()
    report(f"evidence and gradient, n = {n:,}", time_once(step, device))
    times = time_evidence(n, device, peer_once=True)
    at_least(f"Laplace evidence and gradient, n = {n:,}", times["scikit-learn"] / times["ours"], 500, "× scikit-learn")
