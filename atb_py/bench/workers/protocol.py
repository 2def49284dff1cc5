"""What is asked of every engine, and how a worker is asked: a line in, and a line out.

    prefill ROOM SEQUENCES ID...    drops the old sequences and starts these, with room for so many steps
    decode STEPS                    continues them

The answer is `SECONDS TOKEN...`: the time that the engine took, and its greedy token for each step and sequence.
An end token ends nothing. A worker's first argument is its number of threads.
"""

import os
import sys
import time
from collections.abc import Callable, Generator
from typing import NamedTuple, TextIO

Prompts = list[list[int]]  # of one length
# Each item is one token for each sequence. The first comes from the prefill, and each other from a step of decode.
Steps = Generator[list[int], None, None]
# Takes the prompts and the room. The clock runs only while the steps are read, so the model must run only then.
Generate = Callable[[Prompts, int], Steps]


class Answer(NamedTuple):
    seconds: float
    tokens: list[int]


class Generation:
    """An engine in this process."""

    def __init__(self, generate: Generate) -> None:
        self._generate = generate
        self._steps: Steps = (step for step in list[list[int]]())

    def prefill(self, prompts: Prompts, room: int) -> Answer:
        self.close()
        self._steps = self._generate(prompts, room)
        return self.decode(1)

    def decode(self, steps: int) -> Answer:
        start = time.perf_counter()
        tokens = [token for _ in range(steps) for token in next(self._steps)]
        return Answer(time.perf_counter() - start, tokens)

    def close(self) -> None:
        self._steps.close()


def answer_stream() -> TextIO:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what a library prints must not pass for an answer
    return answers


def serve(load: Callable[..., Generate]) -> None:
    """Gives the program's arguments to `load`, and answers until the input ends."""
    answers = answer_stream()
    generation = Generation(load(int(sys.argv[1]), *sys.argv[2:]))
    for line in sys.stdin:
        seconds, tokens = _answer(generation, *line.split())
        print(seconds, *tokens, file=answers, flush=True)
    generation.close()


def _answer(generation: Generation, verb: str, *words: str) -> Answer:
    if verb == "decode":
        return generation.decode(int(words[0]))
    room, sequences, *ids = map(int, words)
    length = len(ids) // sequences
    return generation.prefill([ids[start : start + length] for start in range(0, len(ids), length)], room)
