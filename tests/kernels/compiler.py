"""Compiles the Triton kernels that a call would launch on a card, and reports what they cost. It needs no card.

Launches go through Triton's own launcher, which specialises a kernel on its arguments; only the driver is a stub.
Triton is either interpreted or compiled from import onwards, so this happens in a process of its own.
"""

import multiprocessing
import os
import re
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field

from torchlt._core import fusion

T4 = 75
H100 = 90
_WARP_SIZE = 32


@dataclass(frozen=True)
class Launch:
    """A launch, and what its compiled kernel asks of each thread."""

    name: str
    grid: tuple[int, ...]
    typed_arguments: list[str]  # those whose annotation overrides the type that Triton would infer
    registers: int
    spilled_bytes: int
    loads: set[str]  # their types, such as "v4.b32" for a vector of four 32-bit words
    stores: set[str]
    binary: bytes = field(repr=False)

    def count_instructions(self):
        """The length of the machine code, in which each loop counts once."""
        return len(re.findall(r"/\*[0-9a-f]{4,}\*/ +(?!NOP)\S", _dump(self.binary, "sass")))


class _StubDriver:
    """Each architecture poses as a device with its number, as Triton keeps compiled kernels by device."""

    architecture = H100

    def get_current_device(self):
        return self.architecture

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", self.architecture, _WARP_SIZE)


_driver = _StubDriver()
_launches = []


def start_process():
    """A process to which `launches_of` can be submitted."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=compile_in_place_of_running)


def launches_of(work, architecture):
    """The launches of ``work()``, whose CPU tensors stand for a card's. The kernels' outputs are left unwritten."""
    _driver.architecture = architecture
    _launches.clear()
    work()
    return list(_launches)


def compile_in_place_of_running():
    os.environ.pop("TRITON_INTERPRET", None)
    import triton

    launch = triton.JITFunction.run

    def compile_only(function, *args, grid, warmup, **options):
        kernel = launch(function, *args, grid=grid, warmup=True, **options)
        _launches.append(_describe(function, kernel, grid))

    triton.JITFunction.run = compile_only
    triton.runtime.driver.set_active(_driver)
    fusion.DEVICE_TYPES = {"cpu"}
    fusion._can_launch = lambda: True  # the stub driver needs no C compiler


def _describe(function, kernel, grid):
    usage = _dump(kernel.asm["cubin"], "resource-usage")
    return Launch(
        name=kernel.name,
        grid=grid,
        typed_arguments=[parameter.name for parameter in function.params if parameter.annotation_type],
        registers=int(re.search(r"REG:(\d+)", usage)[1]),
        spilled_bytes=int(re.search(r"STACK:(\d+)", usage)[1]),
        loads=_access_types("ld", kernel.asm["ptx"]),
        stores=_access_types("st", kernel.asm["ptx"]),
        binary=kernel.asm["cubin"],
    )


def _access_types(instruction, ptx):
    return set(re.findall(rf"\b{instruction}\.global\S*?\.((?:v\d\.)?b\d+)", ptx))


def _dump(cubin, section):
    from triton import knobs

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [knobs.nvidia.cuobjdump.path, f"--dump-{section}", file.name]
        return subprocess.run(command, capture_output=True, check=True, text=True).stdout
