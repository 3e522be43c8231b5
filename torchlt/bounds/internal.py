"""What `bounds` shares with the rest of torchlt. It is not part of the public interface."""

from torchlt.bounds._binomial import invert_binomial
from torchlt.bounds._kl import _Inverse
from torchlt.bounds._mixture import KL_SHARE, Tally

__all__ = ["KL_SHARE", "Tally", "_Inverse", "invert_binomial"]
