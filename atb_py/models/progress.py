"""A bar on standard error, for work that turns out to be long. Only a terminal gets one."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_PATIENCE = 2.0  # seconds


@contextmanager
def progress_bar(label: str, unit: str, *, shown: bool = True) -> Iterator[Callable[[int, int], None]]:
    """Gives a function that takes how much is done, and of how much."""
    if not (shown and sys.stderr and sys.stderr.isatty()):
        yield lambda done, total: None
        return

    from tqdm import tqdm

    with tqdm(desc=label, unit=unit, delay=_PATIENCE, leave=False, miniters=0) as bar:

        def advance(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield advance
