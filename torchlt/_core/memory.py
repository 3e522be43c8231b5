"""Chunk sizes, and early refusal of work that cannot fit.

Sizes follow the kind of device and never its free memory: they decide which random numbers go where.
"""

import math
from collections.abc import Sequence

import numpy as np
import psutil
import torch


def working_bytes(device: torch.device) -> int:
    """What one chunk of work should touch: the cache on a CPU, enough to hide launches on a card."""
    return 2**31 if device.type == "cuda" else 2**25


def chunk_length(item_bytes: int, device: torch.device) -> int:
    """How many items of this size make one chunk."""
    return max(1, working_bytes(device) // max(1, item_bytes))


def empty(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device, order: Sequence[int] | None = None
) -> torch.Tensor:
    """A large new tensor, with its dimensions in memory in this ``order``."""
    order = range(len(shape)) if order is None else order
    if device.type != "cpu" or math.prod(shape) < 2**17:
        return torch.empty_permuted(shape, tuple(order), dtype=dtype, device=device)
    # NumPy asks the kernel for huge pages. Faulting in torch's small ones can take longer than the arithmetic.
    strides = torch.empty_permuted(shape, tuple(order), device="meta").stride()
    memory = torch.from_numpy(np.empty(math.prod(shape) * dtype.itemsize + 64, np.uint8))
    aligned = -memory.data_ptr() % 64 // dtype.itemsize
    return memory.new_empty(0, dtype=dtype).set_(memory.untyped_storage(), aligned, shape, strides)


def require_memory(size: int, device: torch.device, what: str) -> None:
    """Raise ``MemoryError`` if ``size`` bytes are more than the device has."""
    if size <= working_bytes(device):
        return
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
    else:
        total = psutil.virtual_memory().total
    if size > total:
        raise MemoryError(f"{what} needs {size / 2**30:,.1f} GiB, and {device} has {total / 2**30:,.1f} GiB")
