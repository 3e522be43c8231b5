"""Sending batches to a card while it works on earlier ones."""

import torch
from torch import Tensor
from torch.utils.data import DataLoader, default_collate


def sent(values: Tensor, device: torch.device | None, source: object) -> Tensor:
    """Part of a batch from ``source``, on ``device`` if that is a card. An ordinary copy would wait for its queue."""
    if device is None or device.type != "cuda" or not values.is_cpu:
        return values
    # Pageable memory has been read when the call returns. Pinned memory is read later, so nobody may write to it.
    is_fresh = isinstance(source, DataLoader) and source.collate_fn is default_collate
    return values.to(device, non_blocking=is_fresh or not values.is_pinned())
