"""What `learners` shares with the rest of torchlt. It is not part of the public interface."""

from torchlt.learners._bootstrap import Bootstrap
from torchlt.learners._erm import search_bytes
from torchlt.learners._failures import Failures
from torchlt.learners._pairing import paired

__all__ = ["Bootstrap", "Failures", "paired", "search_bytes"]
