"""The names under which pickles know our classes."""

import importlib
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

# Pickles of version 1 name the private modules of that time. Each is given with the module that now has its classes.
_MOVED = {
    "torchlt._predictors": "torchlt._evaluation.predictors",
    "torchlt._results": "torchlt._core.results",
    "torchlt.gp._optimise": "torchlt.gp",
    "torchlt.hypotheses._chunks": "torchlt._geometry.chunks",
    "torchlt.hypotheses._points": "torchlt._geometry.points",
    "torchlt.losses._scorer": "torchlt._evaluation.scorer",
    **{f"torchlt.risk._{name}": "torchlt.risk" for name in ("certificate", "certify", "compare")},
    **{f"torchlt.risk._{name}": "torchlt.risk" for name in ("bias_variance", "estimator", "gap_result", "uniform")},
}


def publish(package: str) -> None:
    """Make a package's public classes name it as their module, so that pickles outlast any move inside it."""
    namespace = vars(sys.modules[package])
    for value in map(namespace.get, namespace["__all__"]):
        if isinstance(value, type) and "._" in value.__module__:
            value.__module__ = package


class MovedModules(MetaPathFinder, Loader):
    """Lets pickle import a module that has moved."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        home = importlib.import_module(_MOVED[module.__name__])
        vars(module).update({name: value for name, value in vars(home).items() if isinstance(value, type)})
