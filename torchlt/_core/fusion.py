"""Where Triton kernels run. Elsewhere the same calls use torch operations."""

import importlib.util
import os
import shutil
import subprocess
import sysconfig
import tempfile
import warnings
from functools import cache
from pathlib import Path

import torch

DEVICE_TYPES = {"cuda"} if importlib.util.find_spec("triton") and not torch.version.hip else set()


def runs_on(device: torch.device) -> bool:
    return device.type in DEVICE_TYPES and _can_launch()


@cache
def _can_launch() -> bool:
    """Triton builds a Python extension in C for its first launch, which a slim container may lack the tools for."""
    from triton import knobs

    if knobs.runtime.interpret or knobs.build.impl:
        return True
    fault = _fault_in_building_an_extension()
    if fault:
        warnings.warn(
            f"torchlt is using torch operations in place of its faster Triton kernels, since {fault}. "
            "For the kernels, install gcc or clang and Python's development headers.",
            RuntimeWarning,
            stacklevel=2,
        )
    return not fault


def _fault_in_building_an_extension() -> str | None:
    """Build an empty one, with the compiler and headers that Triton would pick. Its own build may be cached."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if compiler is None:
        return "there is no C compiler"
    # Debian's default scheme points below /usr/local, where the system's Python has no headers.
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    headers = sysconfig.get_path("include", scheme)
    try:
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "empty.c")
            source.write_text("#include <Python.h>\n")
            command = [compiler, str(source), "-shared", "-fPIC", f"-I{headers}", "-o", str(source.with_suffix(".so"))]
            subprocess.run(command, capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return f"{compiler} cannot build a C file that includes Python.h"
    return None
