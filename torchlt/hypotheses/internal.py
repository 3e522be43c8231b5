"""What `hypotheses` shares with the rest of torchlt. It is not part of the public interface."""

from torchlt.hypotheses._base import NoExactMethod, split_conflict
from torchlt.hypotheses._counted import SubsetClass
from torchlt.hypotheses._network import MOST_POINTS
from torchlt.hypotheses._tight import BoxUnions

__all__ = ["MOST_POINTS", "BoxUnions", "NoExactMethod", "SubsetClass", "split_conflict"]
