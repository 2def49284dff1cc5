"""Interleaved timing. Contenders take turns, so that a machine's changing mood falls on all of them alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

# Takes one measurement and gives it: seconds for one call or one token, or bytes.
Trial = Callable[[], float]

_SHORTEST_TRIAL = 0.03


@dataclass(frozen=True)
class Figure:
    median: float
    spread: float  # the interquartile range, as a share of the median
    samples: tuple[float, ...] = field(default=(), compare=False)  # one for each round

    @classmethod
    def of(cls, samples: list[float]) -> "Figure":
        median = statistics.median(samples)
        low, _, high = statistics.quantiles(samples, method="inclusive") if len(samples) > 1 else [median] * 3
        return cls(median, (high - low) / median, tuple(samples))


def paired(figure: Figure, base: Figure) -> Figure:
    """The ratio within each round, where a drift of the machine's speed cancels."""
    return Figure.of([a / b for a, b in zip(figure.samples, base.samples, strict=True)])


def timed(function: Callable[[], object], calls: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        function()
    return (time.perf_counter() - start) / calls


def repeating(function: Callable[[], object]) -> Trial:
    """Warms a function up, and makes a trial of enough calls to outlast the clock's noise."""
    function()
    calls = max(round(_SHORTEST_TRIAL / min(timed(function), timed(function))), 1)
    return lambda: timed(function, calls)


def interleave(trials: Mapping[str, Trial], rounds: int) -> dict[str, Figure]:
    samples: dict[str, list[float]] = {name: [] for name in trials}
    for _ in range(rounds):
        for name, trial in trials.items():
            samples[name].append(trial())
    return {name: Figure.of(values) for name, values in samples.items()}


def best(figures: Mapping[str, Figure], base: Figure | None = None) -> str:
    """Of figures from the same rounds, by their ratios to the base, or else to the first."""
    base = base or next(iter(figures.values()))
    return min(figures, key=lambda name: paired(figures[name], base).median)
