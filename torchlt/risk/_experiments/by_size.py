"""Results with a value for each size and trial."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from torchlt._core.inputs import TensorLike
from torchlt._core.results import Estimate
from torchlt._core.storage import Storable
from torchlt.risk._experiments.summaries import quantiles


class BySize(Storable):
    """Summaries of the quantities that a result holds as tensors of shape (len(sizes), trials)."""

    sizes: tuple[int, ...]
    _QUANTITIES: ClassVar[tuple[str, ...]]

    @property
    def trials(self) -> int:
        return self._values("gap").shape[1]

    @property
    def finished(self) -> Tensor:
        """Which trials have run: all of them, unless the result was read from an unfinished checkpoint folder."""
        return torch.ones_like(self._values("gap"), dtype=torch.bool)

    def mean(self, of: str = "gap") -> Estimate:
        """The mean over trials at each size, with its standard error."""
        return Estimate.of_mean(self._values(of))

    def median(self, of: str = "gap") -> Tensor:
        return self.quantile(0.5, of)

    def quantile(self, q: TensorLike, of: str = "gap") -> Tensor:
        """Quantiles over trials: a value for each size, or a row of them for each of several q."""
        return quantiles(self._values(of), q, self.finished)

    def to_frame(self) -> Any:
        """A pandas DataFrame with a row for each size and trial. It needs pandas."""
        import pandas

        index = {
            "size": torch.tensor(self.sizes, dtype=torch.int64, device="cpu").repeat_interleave(self.trials),
            "trial": torch.arange(self.trials, device="cpu").repeat(len(self.sizes)),
        }
        columns = index | self._columns()
        rows = self.finished.flatten().cpu()
        return pandas.DataFrame({name: values.flatten().cpu()[rows].numpy() for name, values in columns.items()})

    def _columns(self) -> dict[str, Tensor]:
        return {name: values for name in self._QUANTITIES if (values := getattr(self, name)) is not None}

    def _values(self, of: str) -> Tensor:
        names = [name for name in self._QUANTITIES if getattr(self, name) is not None]
        if of not in names:
            raise ValueError(f"of must be {' or '.join(map(repr, names))}, got {of!r}")
        values: Tensor = getattr(self, of)
        return values

    def _summary(self) -> dict[str, Any]:
        columns: dict[str, Any] = {"size": self.sizes}
        for name in BySize._columns(self):
            columns[name] = self.mean(name).formatted()
        for name, level in (("gap 5%", 0.05), ("median", 0.5), ("95%", 0.95)):
            columns[name] = [f"{value:.4g}" for value in self.quantile(level).tolist()]
        return columns
