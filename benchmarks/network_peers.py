"""Other ways to train many networks. Each returns every network's outputs for the ``judged`` inputs."""

import os
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.func import functional_call, grad, stack_module_state, vmap

RATE = 1e-2


class Job(NamedTuple):
    make_model: Callable[[], nn.Sequential]
    loss: nn.Module
    shape: tuple[int, ...]
    """Of one sample."""
    batch_size: int | None = None


def batches(job, x, steps):
    """Each step's rows (trials, batch), or ``None`` for all."""
    if job.batch_size is None:
        yield from [None] * steps
        return
    per_epoch = x.shape[1] // job.batch_size
    for step in range(steps):
        if step % per_epoch == 0:
            order = torch.rand(x.shape[:2], device=x.device).argsort().split(job.batch_size, 1)
        yield order[step % per_epoch]


def fused_loop(job, x, y, steps, judged):
    predictions = []
    for inputs, targets in zip(x, y, strict=True):
        model = job.make_model().to(x.device)
        optimizer = torch.optim.Adam(model.parameters(), lr=RATE, fused=True)
        for rows in batches(job, inputs[None], steps):
            rows = slice(None) if rows is None else rows[0]
            optimizer.zero_grad()
            job.loss(model(inputs[rows]), targets[rows]).backward()
            optimizer.step()
        predictions.append(model.eval()(judged).detach())
    return torch.stack(predictions)


def torch_func(job, x, y, steps, judged):
    """The ensembling recipe of torch's manual, with one fused Adam over the stacked weights."""
    template = job.make_model().to("meta")
    weights, buffers = stack_module_state([job.make_model() for _ in x])
    weights, buffers = ({name: t.detach().to(x.device) for name, t in part.items()} for part in (weights, buffers))
    optimizer = torch.optim.Adam(weights.values(), lr=RATE, fused=True)

    def predict(weights, buffers, inputs):
        return functional_call(template, (weights, buffers), inputs)

    def objective(weights, buffers, inputs, targets):
        return job.loss(predict(weights, buffers, inputs), targets)

    slopes = vmap(grad(objective), randomness="different")
    trial = torch.arange(len(x), device=x.device)[:, None]
    for rows in batches(job, x, steps):
        batch = (x, y) if rows is None else (x[trial, rows], y[trial, rows])
        for name, slope in slopes(weights, buffers, *batch).items():
            weights[name].grad = slope.contiguous()
        optimizer.step()
    template.eval()
    return vmap(predict, (0, 0, None))(weights, buffers, judged)


def warm_jax(job, x, y, steps, judged):
    """vmap over a scan, compiled once for each step count. Its batches are drawn once too, outside the timing."""
    train, jax = _jax_training(job, steps, *x.shape[:2])
    layers = zip(*(job.make_model() for _ in x), strict=True)
    weights = [[w.detach().numpy() for w in stack_module_state(list(layer))[0].values()] for layer in layers]
    with jax.default_device(jax.devices(x.device.type)[0]):
        predictions = train(weights, *(tensor.cpu().numpy() for tensor in (x, y, judged)))
    return torch.tensor(np.array(predictions), device=x.device)


def cold_jax(*arguments):
    """A first call, which traces and compiles."""
    _jax_training.cache_clear()
    return warm_jax(*arguments)


@cache
def _jax_training(job, steps, trials, size):
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax
    import jax.numpy as jnp

    template = job.make_model()
    activations = {
        nn.ReLU: jax.nn.relu,
        nn.Tanh: jnp.tanh,
        nn.SiLU: jax.nn.silu,
        nn.GELU: partial(jax.nn.gelu, approximate=False),
    }

    def predict(weights, x, key=None):
        """Batch norm keeps no running statistics here, which spares JAX a little work."""
        for place, (layer, own) in enumerate(zip(template, weights, strict=True)):
            if isinstance(layer, nn.Linear):
                x = x @ own[0].T + own[1]
            elif isinstance(layer, nn.LayerNorm | nn.BatchNorm1d):
                x = jax.nn.standardize(x, -1 if isinstance(layer, nn.LayerNorm) else 0) * own[0] + own[1]
            elif not isinstance(layer, nn.Dropout):
                x = activations[type(layer)](x)
            elif key is not None:
                x = x * jax.random.bernoulli(jax.random.fold_in(key, place), 1 - layer.p, x.shape) / (1 - layer.p)
        return x

    def objective(weights, inputs, targets, key):
        scores = predict(weights, inputs, key)
        if isinstance(job.loss, nn.MSELoss):
            return jnp.square(scores - targets).mean()
        if isinstance(job.loss, nn.BCEWithLogitsLoss):
            return (jax.nn.softplus(scores) - targets * scores).mean()
        return -(jax.nn.log_softmax(scores) * jax.nn.one_hot(targets, scores.shape[1])).sum(1).mean()

    def fit(key, rows, start, x, y, judged):
        def step(state, now):
            weights, first, second = state
            t, rows = now
            batch = (x, y) if rows is None else (x[rows], y[rows])
            slopes = jax.grad(objective)(weights, *batch, jax.random.fold_in(key, t))
            first = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, first, slopes)
            second = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, second, slopes)
            moves = jax.tree.map(lambda m, v: m / (1 - 0.9**t) / (jnp.sqrt(v / (1 - 0.999**t)) + 1e-8), first, second)
            return (jax.tree.map(lambda w, move: w - RATE * move, weights, moves), first, second), None

        zeros = jax.tree.map(jnp.zeros_like, start)
        return predict(jax.lax.scan(step, (start, zeros, zeros), (jnp.arange(1, steps + 1), rows))[0][0], judged)

    rows = None
    if job.batch_size is not None:
        rows = jnp.asarray(torch.stack(list(batches(job, torch.empty(trials, size), steps)), 1).int().numpy())
    return partial(
        jax.jit(jax.vmap(fit, (0, 0, 0, 0, 0, None))), jax.random.split(jax.random.key(0), trials), rows
    ), jax
