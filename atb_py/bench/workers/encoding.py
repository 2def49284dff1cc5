"""How a worker that runs an encoder is asked. Its arguments are THREADS INPUTS.npz OUTPUT.npy, and then its own.

It writes its result to OUTPUT.npy. To each line `CALLS` it then answers with the seconds for one of so many calls.
"""

import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from .protocol import answer_stream

Inputs = dict[str, np.ndarray]
Run = Callable[[], Any]


def turn(run: Run, calls: int) -> float:
    """The first call is off the clock, as the other engines have had the caches."""
    run()
    start = time.perf_counter()
    for _ in range(calls):
        run()
    return (time.perf_counter() - start) / calls


def serve(load: Callable[..., Run]) -> None:
    answers, (threads, inputs, output, *arguments) = answer_stream(), sys.argv[1:]
    run = load(int(threads), dict(np.load(inputs)), *arguments)
    np.save(output, run())
    for line in sys.stdin:
        print(turn(run, int(line)), file=answers, flush=True)
