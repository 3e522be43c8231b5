"""Progress bars for work that lasts."""

import sys
from typing import Any


def progress_bar(total: int | None, unit: str, enabled: bool) -> Any:
    """A tqdm bar that appears after two seconds, on a terminal or in a notebook."""
    from tqdm.auto import tqdm  # slow to import, and the losses never need it

    watched = sys.stderr.isatty() or "ipykernel" in sys.modules
    return tqdm(total=total, unit=unit, delay=2, leave=False, disable=not (enabled and watched))
