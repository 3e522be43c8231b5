import copy
import io
import math

import pytest
import torch
from scipy import stats
from torch import nn

from torchlt import bounds, pacbayes


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 2)

    def forward(self, x):
        return self.layer(x) - self.layer(0.9 * x)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.GRU(1, 3, batch_first=True), nn.Linear(3, 2)

    def forward(self, x):
        return self.head(self.cell(x[..., None])[0][:, -1])


class Tied(Twice):
    def forward(self, x):
        return self.layer(x) @ self.layer.weight


class Opaque(Twice):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            with torch._C.DisableTorchFunctionSubclass():
                return x @ weight.T

    def forward(self, x):
        return self.Product.apply(x, self.layer.weight)


NETWORKS = {
    "mlp": lambda: nn.Sequential(nn.Linear(2, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.Dropout(), nn.Linear(5, 2)),
    "convolution": lambda: nn.Sequential(nn.Unflatten(1, (1, 2)), nn.Conv1d(1, 1, 1, bias=False), nn.Flatten()),
    "sequence": lambda: nn.Sequential(nn.Unflatten(1, (2, 1)), nn.Linear(1, 1, bias=False), nn.Flatten()),
    "attention": lambda: nn.Sequential(
        nn.Linear(2, 8), nn.Unflatten(1, (2, 4)), nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), nn.Flatten()
    ),
    "twice": Twice,
    "registered twice": lambda: nn.Sequential(layer := nn.Linear(2, 2), nn.Tanh(), layer),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)),
    "tied": Tied,
    "opaque": Opaque,
    "recurrent": Recurrent,
}


@pytest.mark.parametrize("name", NETWORKS)
def test_each_example_gets_a_true_draw_of_the_weights(name, device):
    posterior = pacbayes.GaussianPosterior(NETWORKS[name]().to(device), 0.7, learn_scale=True).eval()
    x, plain, expected = torch.tensor([[1.0, 1.3]], device=device), copy.deepcopy(posterior.prior), []
    with torch.no_grad():
        for parameter in posterior.parameters():
            parameter += 0.3 * torch.randn_like(parameter) * parameter.requires_grad
        found, laws = posterior(x.expand(700, 2)), posterior.distributions()
        for _ in range(700):
            for key, (mean, std) in laws.items():
                plain.get_parameter(key).copy_(torch.normal(mean, std))
            expected.append(plain(x)[0])
    for view in (lambda out: out[:, 0], lambda out: out[:, 0] - out[:, 1]):
        assert stats.ks_2samp(view(found).cpu(), view(torch.stack(expected)).cpu()).pvalue > 1e-4
    assert abs(stats.spearmanr(found[1:, 0].cpu(), found[:-1, 0].cpu()).statistic) < 0.15


def test_divergence_and_certificate_against_their_formulas():
    network = nn.Linear(3, 2)
    posterior = pacbayes.GaussianPosterior(network, 0.5)
    x, y = torch.randn(400, 3), torch.randint(2, (400,))
    optimizer = torch.optim.AdamW(posterior.parameters(), lr=0.1)
    for _ in range(5):
        optimizer.zero_grad()
        pacbayes.objective(posterior, x, y, 400).backward()
        optimizer.step()
    normal, expected = torch.distributions.Normal, 0
    for name, weight in network.named_parameters():
        prior = normal(weight, 0.5 * weight.square().mean().sqrt())
        expected += torch.distributions.kl_divergence(normal(*posterior.distributions()[name]), prior).sum().item()
    found = pacbayes.certify(posterior, (x, y), passes=3, candidates=2)
    upper = bounds.pac_bayes(bounds.kl(found.empirical, 1200, 0.025 / 4), 400, expected, 0.025 * 3 / 4).item()
    assert expected > 0.01 and found.upper == pytest.approx(upper, rel=1e-5) and posterior.training
    assert (
        sum(found.deltas.values()) == pytest.approx(0.05)
        and "randomised" in repr(found)
        and "randomised" in repr(posterior)
    )
    assert pacbayes.certify(posterior, (x, y), passes=3, candidates=2, seed=found.seed) == found


def noisy_signs(n):
    x = torch.randn(n, 1).sort(0).values
    return x, (x[:, 0] > 0) ^ (torch.rand(n) < 0.1)


@pytest.mark.parametrize("fraction", [0, 0.5])
def test_certificates_cover_the_true_risk_of_sorted_data(fraction):
    x, y = noisy_signs(40_000)
    settings = {"prior_fraction": fraction, "delta": 0.3, "epochs": 25, "prior_epochs": 20, "prior_scale": [0.3, 2]}
    models = [
        pacbayes.fit(lambda: nn.Linear(1, 2), noisy_signs(200), passes=2, seed=seed, **settings) for seed in range(12)
    ]
    assert sum(model.certificate.upper < (model.predict(x).cpu() != y).double().mean() for model in models) <= 3
    assert min(model.certificate.upper for model in models) < 0.4 and models[0].certificate.candidates == 2


def test_the_prior_sees_its_own_rows_alone():
    x, seen = torch.randn(120, 2), set()

    class Spy(nn.BatchNorm1d):
        def forward(self, rows):
            if self.training:
                seen.update(rows[:, 0].tolist())
            return super().forward(rows)

    model = pacbayes.fit(
        lambda: nn.Sequential(Spy(2), nn.Linear(2, 1)),
        (x, x[:, 0] > 0),
        prior_fraction=0.25,
        prior_epochs=9,
        epochs=4,
        passes=1,
    )
    assert seen == set(x[model.prior_rows, 0].tolist()) and len(seen) == 30
    assert model.prior[0].num_batches_tracked == 9 and model.certificate.n == model.prior_certificate.n == 90
    given = []
    model = pacbayes.fit(
        lambda: nn.Linear(2, 2), (x, x[:, 0] > 0), train_prior=lambda net, *rows: given.extend(rows), epochs=0, passes=1
    )
    assert set(given[0][:, 0].tolist()) == set(x[model.prior_rows, 0].tolist()) and model.divergence() == 0


def test_order_coding_and_storage_change_nothing():
    x, y = noisy_signs(300)
    state, settings = torch.get_rng_state(), {"prior_epochs": 3, "epochs": 3, "passes": 2}
    model = pacbayes.fit(lambda: nn.LazyLinear(1), (x, y), **settings)
    assert torch.get_rng_state().equal(state) and not model.training
    loader = torch.utils.data.DataLoader(list(zip(x.double(), 2.0 * y[:, None] - 1, strict=True)), 7, shuffle=True)
    with torch.inference_mode():
        assert pacbayes.fit(lambda: nn.LazyLinear(1), loader, **settings).certificate == model.certificate

    torch.save(model.state_dict(), file := io.BytesIO())
    loaded = pacbayes.GaussianPosterior(nn.Linear(1, 1))
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert (loaded.certificate, loaded.prior_certificate) == (model.certificate, model.prior_certificate)
    loaded.shifts[0].data += 1
    with pytest.raises(ValueError, match="changed"):
        _ = loaded.certificate
    assert loaded.prior_certificate == model.prior_certificate
    loaded.prior.weight.data.neg_()
    with pytest.raises(ValueError, match="changed"):
        _ = loaded.prior_certificate


class Closure(Twice):
    def __init__(self):
        super().__init__()
        self.apply_layer = lambda x: self.layer(x.expand(-1, 2))

    def forward(self, x):
        return self.apply_layer(x)


def test_certifying_again_keeps_the_prior_s_rows_out_and_its_choices_paid():
    x, y = noisy_signs(100)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, 2 * y - 1), 9, shuffle=True)
    make_model = lambda: nn.utils.spectral_norm(nn.Linear(1, 2))  # noqa: E731
    model = pacbayes.fit(make_model, loader, prior_epochs=2, epochs=2, passes=1, prior_scale=[0.1, 0.2])
    assert set(model.predict(x).tolist()) <= {-1, 1}
    with pytest.raises(ValueError, match="trained the prior"):
        pacbayes.certify(model, (x.double().numpy(), y))
    rest = ~torch.isin(torch.arange(100), model.prior_rows)
    assert pacbayes.certify(model, (x[rest], y[rest])).candidates == 2


def test_refusals():
    x, y = noisy_signs(20)
    for make_model, data, settings, message in (
        (lambda: nn.Sequential(nn.Linear(1, 1), nn.Sigmoid()), (x, y), {}, "logits"),
        (Closure, (x, y), {"device": "cpu"}, "closure"),
        (lambda: nn.Linear(1, 2), (x, 2 * y), {}, "class number 2"),
        (lambda: nn.Linear(1, 2), (x, x), {}, "class numbers"),
        (lambda: nn.Linear(1, 2), (x * math.nan, y), {}, "finite"),
        (lambda: nn.Linear(1, 2), (x, y), {"prior_fraction": 1}, "prior_fraction"),
    ):
        with pytest.raises(ValueError, match=message):
            pacbayes.fit(make_model, data, **settings)
