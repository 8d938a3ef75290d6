"""Progress bars, which appear only after DELAY_SECONDS."""

import os
from collections.abc import Iterable

from tqdm import tqdm

# An environment variable, so that worker processes inherit it.
ENVIRONMENT_VARIABLE = "SURROGATES_PROGRESS"
DELAY_SECONDS = 2


def show_progress(on: bool = True) -> None:
    """Turn every progress bar on or off. Setting SURROGATES_PROGRESS=0 turns them off too."""
    os.environ[ENVIRONMENT_VARIABLE] = str(int(on))


def track_progress(items: Iterable | None, description: str, total: int | None = None) -> tqdm:
    """A progress bar over `items`. If `items` is None, the caller advances it with `update()`."""
    is_disabled = os.environ.get(ENVIRONMENT_VARIABLE) == "0"
    return tqdm(items, desc=description, total=total, delay=DELAY_SECONDS, leave=False, disable=is_disabled)
