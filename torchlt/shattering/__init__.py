"""Exact questions about any hypothesis class: its labelings of point sets, its growth and its VC dimension."""

from torchlt._core.names import publish
from torchlt.hypotheses.internal import NoExactMethod
from torchlt.shattering._dimension import Bounds, growth_function, shattered_set, vc_dimension
from torchlt.shattering._labelings import Found, Labelings
from torchlt.shattering._questions import (
    count,
    is_shattered,
    labelings,
    missing_labeling,
    realize,
    search,
    stream_labelings,
)

__all__ = [
    "Bounds",
    "Found",
    "Labelings",
    "NoExactMethod",
    "count",
    "growth_function",
    "is_shattered",
    "labelings",
    "missing_labeling",
    "realize",
    "search",
    "shattered_set",
    "stream_labelings",
    "vc_dimension",
]
publish(__name__)
