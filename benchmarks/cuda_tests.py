"""The first stage of ``.ci/card``: the tests that conftest.py marks ``cuda``."""

import os
import sys

import pytest
import torch

HEADER = ()  # it prints no table


def run(device: torch.device, small: bool) -> None:
    options = ["-m", "cuda", "--quiet", "--tb=short", "--disable-warnings"]
    if small:
        options += ["-n", "1", "tests/gp"]  # without a card they run in Triton's interpreter, which is slow
    else:
        # Workers compile kernels side by side, but each also holds memory on the card.
        workers = min(16, len(os.sched_getaffinity(0)))
        options += ["-n", str(workers), "--durations=5", "-o", "faulthandler_timeout=60", "tests"]
    sys.exit(pytest.main(options))
