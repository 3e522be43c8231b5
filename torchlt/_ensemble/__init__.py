"""Training many copies of a module at once, each as it would train alone."""

from torchlt._ensemble.method import Objective
from torchlt._ensemble.sharing import sharing_rehearsals
from torchlt._ensemble.training import Recipe

__all__ = ["Objective", "Recipe", "sharing_rehearsals"]
