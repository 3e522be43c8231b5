"""What `problems` shares with the rest of torchlt. It is not part of the public interface."""

from torchlt.problems._base import losses_in_chunks
from torchlt.problems._cdf import volume
from torchlt.problems._distributions import in_float64

__all__ = ["in_float64", "losses_in_chunks", "volume"]
