"""What `losses` shares with the rest of torchlt. It is not part of the public interface."""

from torchlt.losses._nll import check_likelihood

__all__ = ["check_likelihood"]
