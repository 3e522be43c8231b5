"""What `learners` shares with the rest of torchlt. It is not part of the public interface."""

from torchlt.learners._bootstrap import Bootstrap
from torchlt.learners._erm import search_bytes

__all__ = ["Bootstrap", "search_bytes"]
