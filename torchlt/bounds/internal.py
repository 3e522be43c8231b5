"""What `bounds` shares with the rest of torchlt. It is not part of the public interface."""

from torchlt.bounds._binomial import invert_binomial
from torchlt.bounds._kl import _Inverse

__all__ = ["_Inverse", "invert_binomial"]
