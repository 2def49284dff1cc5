"""A worker for the tests: THREADS BEHAVIOUR [TOKEN...]. It gives those tokens, or else counts on from the prompt."""

import itertools
import sys
import threading
from types import SimpleNamespace

from workers import protocol

# Only a step moves this clock, so that no test depends on the machine's speed.
protocol.time = clock = SimpleNamespace(now=0, perf_counter=lambda: clock.now)


def spin():
    while True:
        pass


def load(_threads, behaviour, *tokens):
    print("a library's chatter", flush=True)
    if behaviour == "crash":
        sys.exit("no such model")
    if behaviour == "spin":
        threading.Thread(target=spin, daemon=True).start()

    def generate(prompts, _room):
        given = itertools.cycle(map(int, tokens))
        for step in itertools.count():
            clock.now += 1000 if behaviour == "slow" else 0.001
            yield [next(given, prompt[-1] + 1 + step) for prompt in prompts]

    return generate


protocol.serve(load)
