"""What `risk` shares with the rest of torchlt. It is not part of the public interface."""

from torchlt.risk._certificates.certificate import shares
from torchlt.risk._certificates.certify import read_delta

__all__ = ["read_delta", "shares"]
