"""The stages of a fit: on a little of the data, and then on more and more of it."""

from typing import TYPE_CHECKING, NamedTuple

import torch

from torchlt._core.ranks import Group
from torchlt.gp._crew import Crew
from torchlt.gp._data import Data
from torchlt.gp._fitting.subsets import growing_subsets
from torchlt.gp._inference.base import Inference
from torchlt.gp._vecchia.method import Vecchia

if TYPE_CHECKING:
    from torchlt.gp._model import Model

_LEAST_TOLERANCE, _SUBSET_TOLERANCE = 1e-5, 0.02  # in nats
_FIRST_BLOCK_ROWS, _FEWEST_BLOCKS, _BLOCK_GROWTH = 2500, 40, 6


class Stage(NamedTuple):
    data: Data
    method: Inference
    tolerance: float
    stride: int = 1
    """With neighbours, one block in this many is used. Thinning the rows would hide their short scales."""


def stages_of(model: "Model", data: Data, group: Group, progress: bool) -> list[Stage]:
    """The last is on all the data."""
    method = _method_for(model, data)
    last = Stage(data, method, max(_LEAST_TOLERANCE, method.row_tolerance * data.n))
    if not isinstance(method, Vecchia):
        *subsets, _ = growing_subsets(data, model._smallest_subset)
        tolerances = (max(_SUBSET_TOLERANCE, method.row_tolerance * subset.n) for subset in subsets)
        return [*(Stage(part, _method_for(model, part), t) for part, t in zip(subsets, tolerances, strict=True)), last]

    method.crew = Crew(group, progress)
    with torch.no_grad():
        places = len(method.layouts.for_problem(model._problem(data), method.neighbours).places.rows)
    stride = places // max(_FIRST_BLOCK_ROWS, _FEWEST_BLOCKS * method.neighbours // 2)
    stages = []
    while stride > 1:
        stages.append(Stage(data, method, max(last.tolerance, _SUBSET_TOLERANCE * stride), stride))
        stride //= _BLOCK_GROWTH
    return [*stages, last]


@torch.no_grad()
def _method_for(model: "Model", data: Data) -> Inference:
    return model._method(model._problem(data))
