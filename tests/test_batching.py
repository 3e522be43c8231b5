"""The parts of batching that training alone would not show."""

import itertools
import types

import numpy as np
import pytest
import scipy.stats
import torch
from torch.nn import functional

from torchlt._batching import Draws, Mapped, Program, PythonState, record, run_batched
from torchlt._core.random import scrambled

SHAPE = (50, 40)


def drawn(function, keys, dtype=torch.float32):
    ones = torch.ones(SHAPE, dtype=dtype, device=keys.device)
    tape = record(lambda: [function(ones)], [ones])
    return run_batched(tape, [ones[None]], Draws(keys))[0].cpu()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "function",
    [
        torch.rand_like,
        torch.randn_like,
        lambda x: x.clone().uniform_(-2, 5),
        lambda x: x.clone().normal_(3, 0.1),
        lambda x: torch.normal(x, 2 * x),
        lambda x: x.clone().exponential_(3),
        lambda x: torch.randint(-2, 3, x.shape, device=x.device),
        lambda x: torch.randint_like(x, 7),
        lambda x: torch.bernoulli(x / 3),
        lambda x: functional.dropout(x, 0.2),
        lambda x: torch.native_dropout(x, 0.2, True)[0],
        lambda x: functional.alpha_dropout(x, 0.2, training=True),
    ],
)
def test_draws_have_torchs_distributions(function, dtype, device):
    ours = drawn(function, torch.arange(30, device=device), dtype)
    theirs = function(torch.ones(ours.shape, dtype=dtype, device=device)).cpu()
    assert ours.dtype == theirs.dtype and scipy.stats.ks_2samp(ours.flatten(), theirs.flatten()).pvalue > 1e-4


def test_draws_are_independent_across_places_calls_and_neighbouring_keys():
    values = drawn(lambda x: torch.stack([torch.rand_like(x), torch.rand_like(x)]), torch.arange(200))
    cells = (values * 8).long()
    for dim in range(values.ndim):
        first, second = (cells.narrow(dim, start, cells.shape[dim] - 1).flatten() for start in (0, 1))
        assert scipy.stats.chisquare(torch.bincount(8 * first + second)).pvalue > 1e-4
    # A key and a place meet through exclusive or, which a weak hash would leave in the parity of rectangles.
    bits = (values.flatten(1) < 0.5).long()
    parities = (bits[::2, ::2] + bits[::2, 1::2] + bits[1::2, ::2] + bits[1::2, 1::2]) % 2
    assert scipy.stats.binomtest(int(parities.sum()), parities.numel()).pvalue > 1e-4


def test_permutations_are_uniform():
    orders = drawn(lambda x: torch.randperm(4), torch.arange(4800))
    counts = orders.unique(dim=0, return_counts=True)[1]
    assert len(counts) == 24 and scipy.stats.chisquare(counts).pvalue > 1e-4


def test_scrambled_is_splitmix64():
    published = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]
    assert [value % 2**64 for value in scrambled(torch.arange(1, 4)).tolist()] == published


def test_a_program_repeats_only_what_changes_and_is_needed(device):
    fixed, moving, result, previous = torch.randn(4, 5, 5, dtype=torch.float64, device=device).unbind()
    fixed, moving, result, previous = (tensor.clone() for tensor in (fixed, moving, result, previous))

    def compute():
        moving.exp()
        return [(fixed.sin() @ moving).T.cos() * 2, moving + 1, moving]

    program = Program(compute, [moving], [result, moving, previous])
    for _ in range(3):
        expected = [tensor.clone() for tensor in compute()]
        program()
        torch.testing.assert_close([result, moving, previous], expected)
    assert not any("sin" in str(step) or "exp" in str(step) for step in program.steps)


COUNTER = 0


def count_globally():
    global COUNTER
    COUNTER += 1
    return COUNTER


class Counting:
    total = 0

    def in_class(self):
        Counting.total += 1
        return Counting.total


def counters():
    number, history, settings, array = 0, [], types.SimpleNamespace(step=0), np.zeros(1)

    def in_cell():
        nonlocal number
        number += 1
        return number

    def in_namespace():
        settings.step += 1
        return settings.step

    def in_list():
        history.append(None)
        return len(history)

    return [in_cell, in_namespace, in_list, lambda: np.add(array, 1, out=array)[0], count_globally, Counting().in_class]


@pytest.mark.parametrize("count", counters())
def test_python_state_is_seen_and_put_back(count):
    state = PythonState([lambda: count()])
    assert state.change() is None and count() == 1 and state.change() is not None
    state.restore()
    assert count() == 1
    state.restore()


def test_streams_are_seen_and_go_on():
    stream = itertools.count()
    state = PythonState([lambda: next(stream)])
    next(stream)
    state.restore()
    assert state.change() == "stream" and state.change(streams=False) is None and next(stream) == 1


def test_a_mapped_function_follows_its_settings():
    settings, x = {"scale": 1}, torch.arange(6.0).view(3, 2)

    def scaled(row):
        return row * settings["scale"]

    mapped = Mapped(scaled, [scaled])
    assert mapped(3, [x]).equal(x)
    settings["scale"] = 2
    assert mapped(3, [x]).equal(2 * x)
