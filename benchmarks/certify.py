"""a certificate for the error rate, against a bare inference loop that counts errors over the same batches."""

from functools import partial

import torch
from torch import nn
from torch.utils.data import DataLoader, StackDataset, TensorDataset

from benchmarks.harness import compare
from benchmarks.pacbayes import convolutional, fully_connected
from torchlt import losses, risk


@torch.no_grad()
def bare_loop(model, batches, device):
    errors = 0
    for batch in batches:
        x, y = batch.values() if isinstance(batch, dict) else batch
        errors += (model(x.to(device)).argmax(1) != y.to(device)).sum()
    return int(errors)


def certified(model, data):
    certificate = risk.certify(model, data, losses.ZeroOneLoss(), progress=False)
    return round(certificate.empirical * certificate.n)


def tiny():
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 10))


def run(device):
    x, y = torch.randn(10_000, 1, 28, 28), torch.randint(10, (10_000,))
    for make_model, rows, batch_size, as_dicts in (
        (fully_connected, 10_000, 128, False),
        (convolutional, 2000, 100, False),
        (tiny, 10_000, 128, False),
        (tiny, 10_000, 7, False),
        (tiny, 300, 128, False),
        (fully_connected, 10_000, None, False),
        (fully_connected, 10_000, 128, True),
        (tiny, 10_000, 32, True),
    ):
        model, data = make_model().to(device).eval(), (x[:rows], y[:rows])
        examples = StackDataset(input=data[0], labels=data[1]) if as_dicts else TensorDataset(*data)
        loader = DataLoader(examples, batch_size) if batch_size else None
        form = f"a DataLoader, {'dict ' * as_dicts}batches of {batch_size}" if batch_size else "tensors"
        label = f"{make_model.__name__.replace('_', ' ')} network, {rows:,} rows, {form}"
        peer = {"bare loop": partial(bare_loop, model, loader or [data], device)}
        compare(
            label,
            device,
            partial(certified, model, loader or data),
            peer,
            partial(torch.testing.assert_close, atol=1, rtol=0),
        )
