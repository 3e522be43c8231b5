"""How well a PyTorch model generalises, and what can be proved about it.

Import the parts that you need, as in ``from torchlt import losses, risk``.
"""

import sys

from torchlt._core.names import MovedModules

sys.meta_path.append(MovedModules())
