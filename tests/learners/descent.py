"""The oracle for gradient descent: a plain torch loop on each trial, from the same weights and batches."""

import copy
import itertools

import torch
from torch import nn, optim
from torch.testing import assert_close

from torchlt._core.random import derive_seed
from torchlt._ensemble.batches import batch_rows
from torchlt._ensemble.stacked import Stacked
from torchlt.learners import GradientDescent

TRIALS, N, STEPS, SEED = 3, 14, 12, 7


def mlp(*middle):
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), *middle, nn.Linear(6, 1))


class Lambda(nn.Module):
    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.function(self, x)


def plain_loop(model, loss, batches, optimizer, scheduler=None, clip_norm=None, augment=lambda x: x):
    optimizer = optimizer(list(model.parameters()), lr=1e-2)
    scheduler = scheduler and scheduler(optimizer)
    for inputs, targets in batches:

        def closure(inputs=inputs, targets=targets):
            optimizer.zero_grad()
            value = loss(model(augment(inputs.clone())), targets).mean()
            value.backward()
            if clip_norm:
                nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
            return value.detach()

        if isinstance(optimizer, optim.LBFGS):
            optimizer.step(closure)
        else:
            value = closure()
            optimizer.step()
        if isinstance(scheduler, optim.lr_scheduler.ReduceLROnPlateau):
            scheduler.step(value)
        elif scheduler:
            scheduler.step()


def assert_trains_as_alone(
    make, device, *, stacked, optimizer=optim.Adam, loss=None, x=None, y=None, batch_size=5, steps=STEPS, **recipe
):
    """Returns the fits."""
    built = []

    def make_model():
        built.append(make().double())
        return copy.deepcopy(built[-1])

    loss = loss or nn.MSELoss()
    x = (torch.randn(TRIALS, N, 4, dtype=torch.float64) if x is None else x).to(device)
    y = (torch.rand(*x.shape[:2], 1, dtype=torch.float64) if y is None else y).to(device)
    learner = GradientDescent(make_model, loss, steps=steps, optimizer=optimizer, batch_size=batch_size, **recipe)
    fits = learner.fit(x, y, seed=SEED)
    assert isinstance(fits, Stacked) == stacked, fits.one_by_one
    assert not fits.diverged.any()
    trials, size = x.shape[:2]
    order = batch_rows(trials, size, batch_size or size, derive_seed(SEED, "fit"), x.device)
    order = list(itertools.islice(order, steps))
    own, shared = fits(x), fits.on_shared(x[0])
    for trial, model in enumerate(built[:trials]):
        rows = [slice(None) if step is None else step[trial] for step in order]
        own_loss = copy.deepcopy(loss).to(device) if isinstance(loss, nn.Module) else loss
        plain_loop(model.to(device), own_loss, [(x[trial, r], y[trial, r]) for r in rows], optimizer, **recipe)
        assert_close(fits[trial].state_dict(), model.state_dict(), rtol=1e-6, atol=1e-7)
        assert_close(own[trial], model.eval()(x[trial].clone()), rtol=1e-6, atol=1e-7)
        assert_close(shared[trial], model(x[0].clone()), rtol=1e-6, atol=1e-7)
    return fits
