"""Finds what repeats in a sequence, such as a model's layers, so that it can be shown once."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_MIN_HIDDEN = 8  # fewer items are easier to read in full


class Run(NamedTuple):
    start: int
    period: int
    times: int

    @property
    def shown(self) -> range:
        return range(self.start, self.start + self.period)

    @property
    def end(self) -> int:
        return self.start + self.period * self.times


def fold(items: Sequence[Hashable]) -> list[Run]:
    """Runs that cover the items, in order."""
    numbers: dict[Hashable, int] = {}
    codes = np.array([numbers.setdefault(item, len(numbers)) for item in items])
    runs, spans = [], [(0, len(items))]
    for start, end in spans:
        if start < end:
            runs.append(run := _best_run(codes, start, end))
            spans += [(start, run.start), (run.end, end)]
    return sorted(runs)


def _best_run(codes: NDArray[np.int_], start: int, end: int) -> Run:
    """The one that hides the most."""
    best, most = Run(start, end - start, 1), _MIN_HIDDEN - 1
    for period in range(1, (end - start) // 2 + 1):
        if end - start - period <= most:
            break
        same = codes[start + period : end] == codes[start : end - period]
        breaks = np.flatnonzero(np.concatenate([[True], ~same, [True]]))
        longest = np.diff(breaks).argmax()
        repeats = int(breaks[longest + 1] - breaks[longest] - 1) // period
        if repeats * period > most:
            best, most = Run(start + int(breaks[longest]), period, repeats + 1), repeats * period
    return best
