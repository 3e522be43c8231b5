"""Our Gaussian processes as BoTorch models. This needs ``pip install torchlt[botorch]``."""

import importlib.util

if importlib.util.find_spec("botorch") is None:
    raise ModuleNotFoundError("torchlt.botorch needs BoTorch: pip install 'torchlt[botorch]'", name="botorch")

from torchlt._core.names import publish
from torchlt.botorch._model import GPModel

__all__ = ["GPModel"]
publish(__name__)
