"""What `gp` shares with the rest of torchlt. It is not part of the public interface."""

from torchlt.gp._columns import Column, Columns, default_names, is_table
from torchlt.gp._hyperparameters import Hyperparameter, hyperparameters_of, settings_of
from torchlt.gp._series import require_present

__all__ = [
    "Column",
    "Columns",
    "Hyperparameter",
    "default_names",
    "hyperparameters_of",
    "is_table",
    "require_present",
    "settings_of",
]
