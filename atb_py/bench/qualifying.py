"""Finds each engine's best setting for each row, in short heats.

One setting is loaded at a time, as all of them would not fit in memory. Each takes turns with us, and its ratio to us
is what compares with another's, minutes later.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain

from atb_py.bench.engines import Engine, our_engine
from atb_py.bench.lineup import Lineup
from atb_py.bench.peers.setting import Setting
from atb_py.bench.timing import interleave, paired
from atb_py.bench.turns import OURS, Player, Work, equal_turns
from atb_py.models.llm import LLM

_TURN_SECONDS, _ROUNDS = 0.2, 3
_PROBE = Work(context=32, room=0)
# What a heat may spend on a prompt: one that it times, and one that only fills the cache.
_TIMED_SECONDS, _FILLING_SECONDS = 0.6, 5.0

# For each row, by its name.
Entrants = Mapping[str, Sequence[Setting]]


def best_settings(llm: LLM, lineup: Lineup, works: Mapping[str, Work], entrants: Entrants) -> Entrants:
    """One for each engine. An engine's only setting needs no heat."""
    heats, costs = _Heats(llm, works), dict[tuple[str, Setting], float]()
    for setting in dict.fromkeys(chain(*entrants.values())):
        for row, settings in entrants.items():
            contested = setting in settings and len(_by_engine(settings)[setting.engine]) > 1
            if contested and (worker := lineup.only([setting]).get(setting)):
                costs[row, setting] = heats.cost(row, worker)
    return {
        row: [min(rivals, key=lambda one: costs.get((row, one), math.inf)) for rivals in _by_engine(settings).values()]
        for row, settings in entrants.items()
    }


def _by_engine(settings: Sequence[Setting]) -> dict[str, list[Setting]]:
    return {setting.engine: [other for other in settings if other.engine == setting.engine] for setting in settings}


class _Heats:
    def __init__(self, llm: LLM, works: Mapping[str, Work]) -> None:
        self._vocabulary = llm._config.vocab_size
        probe = Player(our_engine(llm), _PROBE, self._vocabulary)
        rate = 1 / min(probe.turn(1), probe.turn(1))
        self._ours = {
            row: Player(our_engine(llm), shortened(work, rate), self._vocabulary) for row, work in works.items()
        }

    def cost(self, row: str, engine: Engine) -> float:
        """The engine's time over ours."""
        ours = self._ours[row]
        players = {OURS: ours, "peer": Player(engine, ours.work, self._vocabulary)}
        figures = interleave(equal_turns(players, _TURN_SECONDS).trials, _ROUNDS)
        return paired(figures["peer"], figures[OURS]).median


def shortened(work: Work, rate: float) -> Work:
    """Halves the prompts until a heat can afford them, at so many tokens a second."""
    context, affordable = work.context, rate * (_FILLING_SECONDS if work.room else _TIMED_SECONDS)
    while context * work.sequences > max(affordable, _PROBE.context) and context > 1:
        context //= 2
    return replace(work, context=context)
