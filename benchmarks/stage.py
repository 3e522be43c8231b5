"""One stage of ``.ci/card``: ``python -m benchmarks.stage module:function device small|full [argument ...]``."""

import importlib
import sys

import torch

from benchmarks.harness import HEADER, describe_machine, print_header
from torchlt._core.inputs import as_device


def main() -> None:
    name, device_name, size, *arguments = sys.argv[1:]
    module_name, function_name = name.split(":")
    device = as_device(device_name)
    module = importlib.import_module(module_name)
    print(describe_machine(device), end="\n\n")
    if header := getattr(module, "HEADER", HEADER):
        print_header(header)
    torch.manual_seed(0)
    getattr(module, function_name)(device, size == "small", *arguments)


if __name__ == "__main__":
    main()
