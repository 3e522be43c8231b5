"""One stage of ``.ci/card``: ``python -m benchmarks.stage module:function device small|full [argument ...]``."""

import os
import pkgutil
import sys

import pytest
import torch

from benchmarks.harness import describe_machine, print_header
from torchlt._inputs import as_device


def run_tests(device: torch.device, small: bool) -> None:
    print(describe_machine(device))
    options = ["-m", "cuda", "--quiet", "--tb=short", "--disable-warnings"]
    if small:
        options += ["-n", "1", "tests/gp"]  # without a card they run in Triton's interpreter, which is slow
    else:
        # Most of the time goes on compiling kernels, but each worker also holds memory on the card.
        workers = min(16, len(os.sched_getaffinity(0)))
        options += ["-n", str(workers), "--durations=5", "-o", "faulthandler_timeout=60", "tests"]
    sys.exit(pytest.main(options))


def main() -> None:
    name, device_name, size, *arguments = sys.argv[1:]
    function = pkgutil.resolve_name(name)
    device = as_device(device_name)
    torch.manual_seed(0)
    if function.__name__ != run_tests.__name__:
        print(describe_machine(device), end="\n\n")
        print_header()
    function(device, size == "small", *arguments)


if __name__ == "__main__":
    main()
