"""cuDNN refuses backward through a recurrent layer in eval mode, so such a forward must not use it."""

import pytest
import torch
from torch import nn

from torchlt import losses, pacbayes, risk


class Reader(nn.Module):
    def __init__(self, kind=nn.GRU):
        super().__init__()
        self.layer = kind(3, 2, batch_first=True)

    def forward(self, x):
        return self.layer(x)[0][:, -1]


@pytest.fixture
def sample(device):
    return torch.randn(6, 4, 3, device=device), torch.arange(6, device=device) % 2


@pytest.fixture
def cudnn_states(monkeypatch):
    """Whether cuDNN was on, after each call of a recurrent or linear layer."""
    monkeypatch.setattr(torch.backends.cudnn, "is_available", lambda: True)
    states = []

    def note(layer, args, output):
        if isinstance(layer, nn.RNNBase | nn.Linear):
            states.append(torch.backends.cudnn.enabled)

    with nn.modules.module.register_module_forward_hook(note):
        yield states
    assert torch.backends.cudnn.enabled


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
@pytest.mark.parametrize("hidden", [False, True])
def test_the_empirical_risk_has_a_gradient(kind, hidden, sample, device, cudnn_states):
    net = Reader(kind).to(device)
    model = (lambda x: net(x)) if hidden else net
    risk.empirical_risk(model, sample, losses.CrossEntropyLoss(), batch_size=3).value.backward()
    assert cudnn_states == [False, False] and net.layer.weight_hh_l0.grad.any()


def test_a_posterior_trains(sample, device, cudnn_states):
    posterior = pacbayes.GaussianPosterior(Reader().to(device)).train()
    pacbayes.objective(posterior, *sample, n=1000).backward()
    assert cudnn_states == [False] and posterior.shifts[0].grad.any()


def test_cudnn_stays_on_for_other_layers_and_without_gradients(sample, device, cudnn_states):
    x, y = sample
    risk.empirical_risk(nn.Linear(3, 2).to(device), (x[:, 0], y), losses.CrossEntropyLoss())
    with torch.no_grad():
        risk.empirical_risk(Reader().to(device), sample, losses.CrossEntropyLoss())
    assert set(cudnn_states) == {True}


def test_a_scripted_layer_is_found_and_an_error_turns_cudnn_back_on(sample, device, cudnn_states):
    def failing(prediction, target):
        raise KeyError(f"cuDNN enabled: {torch.backends.cudnn.enabled}")

    with pytest.raises(KeyError, match="enabled: False"):
        risk.empirical_risk(torch.jit.script(Reader().to(device)), sample, failing)
    assert torch.backends.cudnn.enabled
