"""Counting, on any device, the calls at which the host would wait for a card."""

from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

_READ_VALUES = {"_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select", "_unique2", "unique_dim"}
_CHECK_THEIR_SOLVER = {"_linalg_svd", "_linalg_eigh", "_linalg_check_errors", "linalg_pinv"}
_COPY_TO_HOST = {torch.Tensor.tolist, torch.Tensor.cpu, torch.Tensor.numpy}


class _Operations(TorchDispatchMode):
    def __init__(self, waits):
        super().__init__()
        self.waits = waits

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        indices = args[1] if name in ("index", "index_put_") else ()
        by_mask = any(index is not None and index.dtype == torch.bool for index in indices)
        if by_mask or name in _READ_VALUES | _CHECK_THEIR_SOLVER:
            self.waits.append(name)
        return func(*args, **(kwargs or {}))


class _Copies(TorchFunctionMode):
    """On a CPU these calls never reach the dispatcher."""

    def __init__(self, waits):
        super().__init__()
        self.waits = waits

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in _COPY_TO_HOST:
            self.waits.append(func.__name__)
        return func(*args, **(kwargs or {}))


@contextmanager
def recorded_waits():
    """A list that gains a name for each wait. Under a dispatch mode, torchlt checks values as it does on a card."""
    waits = []
    with _Copies(waits), _Operations(waits):
        yield waits
