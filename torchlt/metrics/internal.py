"""What `metrics` shares with the rest of torchlt. It is not part of the public interface."""

from torchlt.metrics._base import ByClass, Finding, Rows
from torchlt.metrics._classes import Classes
from torchlt.metrics._scores import are_chances, are_probabilities, lone_scores

__all__ = ["ByClass", "Classes", "Finding", "Rows", "are_chances", "are_probabilities", "lone_scores"]
