"""What `shattering` shares with the rest of torchlt. It is not part of the public interface."""

from torchlt.shattering._questions import check_exact_class, read, read_one

__all__ = ["check_exact_class", "read", "read_one"]
