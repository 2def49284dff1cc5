"""A row's work, cut into turns that are the same for every engine."""

import random
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import NamedTuple

from atb_py.bench.engines import Engine
from atb_py.bench.timing import Trial

OURS = "ours"

_SHORT_STEP = 0.1  # seconds. The costs of a first run can double a shorter one, so that is run again.
_LONG_STEP = 2.0  # seconds, in which those costs are lost


@dataclass(frozen=True)
class Work:
    context: int
    room: int  # steps of decode before the sequences start again; with none, a step is a prefill
    sequences: int = 1

    @property
    def tokens(self) -> int:
        """Those that count, in one step."""
        return self.sequences * (1 if self.room else self.context)


class Player:
    """An engine at one kind of work. Each prompt is new, so that no cache of prefixes can help."""

    def __init__(self, engine: Engine, work: Work, vocabulary: int) -> None:
        self.work, self._engine, self._ids = work, engine, range(vocabulary)
        self.mean_context = work.context / 2  # the keys that a token of the last turn attended to
        self._room_left = 0

    def turn(self, steps: int) -> float:
        """Seconds for a token."""
        seconds = self._decode(steps) if self.work.room else sum(self._prefill() for _ in range(steps))
        return seconds / (steps * self.work.tokens)

    def warm_up(self) -> float:
        """Gives the seconds of a step."""
        first = self.turn(1) * self.work.tokens
        return first if first > _SHORT_STEP else self.turn(1) * self.work.tokens

    def _decode(self, steps: int) -> float:
        """Starts again, off the clock, whenever the room is used."""
        seconds, contexts = 0.0, list[int]()
        while len(contexts) < steps:
            if not self._room_left:
                self._prefill()
            run = min(steps - len(contexts), self._room_left)
            start = self.work.context + self.work.room - self._room_left
            seconds += self._engine.decode(run).seconds
            contexts += range(start + 1, start + 1 + run)
            self._room_left -= run
        self.mean_context = fmean(contexts)
        return seconds

    def _prefill(self) -> float:
        prompts = [random.choices(self._ids, k=self.work.context) for _ in range(self.work.sequences)]
        self._room_left = self.work.room
        return self._engine.prefill(prompts, self.work.room).seconds


class Turns(NamedTuple):
    trials: dict[str, Trial]
    seconds: float  # what a turn is expected to take


def equal_turns(players: Mapping[str, Player], seconds: float) -> Turns:
    """Warms the players up, and gives them all as many steps: those that take about so long on average, or one."""
    step = players[OURS].warm_up()
    if step < _LONG_STEP:
        step = fmean([step, *(player.warm_up() for name, player in players.items() if name != OURS)])
    steps = max(round(seconds / step), 1)
    return Turns({name: partial(player.turn, steps) for name, player in players.items()}, steps * step)
