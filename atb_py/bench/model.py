"""A language model on the CPU, against the fastest of the peers."""

import re
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from atb_py.bench.agreement import Judge
from atb_py.bench.engines import Engine, Worker, our_engine
from atb_py.bench.lineup import Lineup
from atb_py.bench.model_floor import ModelFloor
from atb_py.bench.peers import ENGINES, transformers
from atb_py.bench.peers.llama_cpp import gguf_file
from atb_py.bench.peers.setting import Peer, Setting
from atb_py.bench.qualifying import Entrants, best_settings
from atb_py.bench.report import Row
from atb_py.bench.selection import Wanted
from atb_py.bench.timing import best, interleave
from atb_py.bench.turns import OURS, Player, Work, equal_turns
from atb_py.models.llm import LLM

_TURN_SECONDS = 0.8
_ROUNDS = 5
_LONG_TURN_SECONDS, _ROUNDS_OF_LONG_TURNS = 2.0, 3


class _Run(NamedTuple):
    name: str
    work: Work
    weights: str = "16-bit"
    against: tuple[Peer, ...] = ENGINES
    on_request: bool = False  # runs only if a pattern finds it, and its peer is there


_GGUF = ("Q4_0", "Q4_K_M", "Q8_0")  # we run the very file that llama.cpp does
_DECODE = Work(16, room=64)
_MAIN = {"decode": _DECODE, "decode, 16 sequences": Work(16, room=32, sequences=16), "prefill 512": Work(512, room=0)}
_RUNS = (
    *(_Run(name, work) for name, work in _MAIN.items()),
    # Against the floor alone: with a large model, filling each peer's cache would take as long as all the other rows.
    _Run("decode at context 2048", Work(2048, room=256), against=()),
    _Run("decode, against transformers", _DECODE, against=(transformers.settings,), on_request=True),
    *(_Run(f"int8 {name}", work, "int8") for name, work in _MAIN.items()),
    *(_Run(f"{kind} {name}", work, kind, on_request=True) for kind in ("int4", *_GGUF) for name, work in _MAIN.items()),
)


def model_rows(model: str, precision: str, peers: Path, only: str, rounds: int | None, wanted: Wanted) -> Iterator[Row]:
    """Gives the floor alone where no peer is installed."""
    entrants = {run.name: _entrants(run, model, peers, wanted) for run in _RUNS}
    chosen = [run for run in _RUNS if _is_chosen(run, only, entrants)]
    for weights in dict.fromkeys(run.weights for run in chosen):
        works = {run.name: run.work for run in chosen if run.weights == weights}
        source = gguf_file(peers, model, weights) if weights in _GGUF else model
        quantize = weights if weights.startswith("int") else None
        llm = LLM(source, quantize=quantize, precision=precision, enable_prefix_caching=False)
        yield from _rows(llm, weights, peers, works, {name: entrants[name] for name in works}, rounds)
        del llm  # before the next one loads


def _is_chosen(run: _Run, only: str, entrants: Entrants) -> bool:
    found = bool(re.search(only, run.name, re.IGNORECASE))
    return found and (not run.on_request or bool(only and entrants[run.name]))


def _entrants(run: _Run, model: str, peers: Path, wanted: Wanted) -> list[Setting]:
    installed = (setting for peer in run.against for setting in peer(peers, model, run.weights))
    return [setting for setting in installed if wanted(run.name, setting.name)]


def _rows(
    llm: LLM, weights: str, peers: Path, works: Mapping[str, Work], entrants: Entrants, rounds: int | None
) -> Iterator[Row]:
    judge, floor = Judge(llm, weights), ModelFloor(llm, weights != "16-bit", peers)
    with closing(our_engine(llm)) as ours:
        judge.check("atb-py", ours)
    with closing(Lineup(judge)) as lineup:
        finalists = best_settings(llm, lineup, works, entrants)
        for name, work in works.items():
            row = _final(llm, name, work, lineup.only(finalists[name]), floor, rounds)
            yield replace(row, left_out=tuple(why for one, why in lineup.left_out.items() if one in entrants[name]))


def _final(
    llm: LLM, name: str, work: Work, workers: Mapping[Setting, Worker], floor: ModelFloor, rounds: int | None
) -> Row:
    engines: dict[str, Engine] = {OURS: our_engine(llm), **{setting.name: one for setting, one in workers.items()}}
    players = {name: Player(engine, work, llm._config.vocab_size) for name, engine in engines.items()}
    turns = equal_turns(players, _TURN_SECONDS)
    bound, least = floor.of(players[OURS])
    rounds = rounds or (_ROUNDS if turns.seconds < _LONG_TURN_SECONDS else _ROUNDS_OF_LONG_TURNS)
    figures = interleave({**turns.trials, bound: least}, rounds)
    peers = {setting.name: figures[setting.name] for setting in workers}
    peer = best(peers, figures[OURS]) if peers else ""
    return Row(name, figures[OURS], peer, peers.get(peer), bound, figures[bound], unit="token", peers=peers)
