"""What a fit tells about itself."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class FitReport:
    """How `fit` went. For a batch, ``converged`` has the batch's shape."""

    converged: Tensor
    evaluations: int
    """Of the evidence and its gradient, on all the data."""
    subset_evaluations: int
    log_evidence: Tensor
