"""Errors that cost only their own trials."""

import warnings


class Failures:
    """Keeps the first error of an experiment, to tell the user once."""

    def __init__(self) -> None:
        self.first: Exception | None = None

    def note(self, error: Exception) -> None:
        if self.first is None:
            self.first = error

    def report(self, diverged: int, trials: int) -> None:
        """Warn, or raise the error if no trial is left: the fault is then the estimator's, and no sample's."""
        if self.first is None or diverged == 0:
            return
        if diverged == trials:
            self.first.add_note(f"The estimator failed on every one of {trials} samples.")
            raise self.first
        warnings.warn(
            f"{diverged} of {trials} trials count as diverged. The estimator's first error was "
            f"{type(self.first).__name__}: {self.first}",
            stacklevel=3,
        )
