"""A model's fitted values as a short table, in the data's units."""

from typing import Any


def describe(model: Any) -> str:
    return f"{type(model).__name__} on {model.x.shape[-2]:,} rows"
