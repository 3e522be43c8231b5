"""default classifiers on half of each data set: log loss on the other half, and the time to fit and predict."""

import warnings
from functools import partial

import gpytorch
import numpy as np
import torch
from sklearn.gaussian_process import GaussianProcessClassifier
from sklearn.gaussian_process.kernels import RBF
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.svm import SVC

from benchmarks.class_data import SETS, halves, standardised
from benchmarks.harness import answer_and_time, at_most, duration
from torchlt import gp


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


def ours(inference, device, x, y, new):
    model = gp.GPClassification(torch.tensor(x, device=device), y, inference=inference).fit(progress=False)
    return model.predict(new).probabilities.cpu().numpy()


def estimator(make):
    return lambda x, y, new: make(x.shape[1]).fit(x, y).predict_proba(new)


PEERS = {
    "SVC": estimator(lambda dim: SVC(C=10, probability=True, random_state=0)),
    "scikit-learn's GP": estimator(lambda dim: GaussianProcessClassifier(1.0 * RBF(dim**0.5))),
    "gpytorch, variational": variational,
    "logistic regression": estimator(lambda dim: LogisticRegression(max_iter=1000)),
}
HEADER = ("data", "torchlt", "torchlt, Laplace", *PEERS)


def run(device):
    warnings.simplefilter("ignore")  # scikit-learn's, about hyperparameters at their bounds
    ours(None, device, *halves("iris")[:3])  # the first call loads code
    losses, times = [], []
    for name in SETS:
        x, y, new, truth = halves(name)
        scaled, new_scaled = standardised(name, x, new)
        jobs = [partial(ours, inference, device, x, y, new) for inference in (None, "laplace")]
        jobs += [partial(peer, scaled, y, new_scaled) for peer in PEERS.values()]
        torch.manual_seed(0)
        answers, seconds = zip(*(answer_and_time(job, device) for job in jobs), strict=True)
        losses.append([log_loss(truth, answer) for answer in answers])
        times.append(seconds)
        cells = [f"{loss:.3f}, {duration(each)}" for loss, each in zip(losses[-1], seconds, strict=True)]
        print(f"| {name}: {len(x)} × {x.shape[1]}, {y.max() + 1} classes | {' | '.join(cells)} |", flush=True)
    means, times = np.exp(np.log(losses).mean(0)), np.array(times)
    print(f"| geometric mean | {' | '.join(f'{mean:.3f}' for mean in means)} |")
    at_most("log loss", means[0] / means[2:-1].min(), 1, "× the best kernel peer's")
    at_most("time, on the worst data set", (times[:, 0] / times[:, 1]).max(), 3, "× Laplace's")
    at_most("time on digits", times[-1, 0] / times[-1, -2], 1, "× gpytorch's variational classifier's")
