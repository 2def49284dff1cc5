"""Our engine and the peers' workers, behind one interface."""

import os
import signal
import subprocess
import tempfile
import time
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Protocol

import torch

from atb_py.bench.peers.setting import Setting
from atb_py.bench.workers.protocol import Answer, Generation, Prompts, Steps
from atb_py.errors import AtbError
from atb_py.models.llm import LLM

_NO_TELEMETRY = {
    "CI": "true",
    "NNCF_CI": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
_GLANCE, _GLANCES = 0.005, 100


class Engine(Protocol):
    def prefill(self, prompts: Prompts, room: int) -> Answer: ...

    def decode(self, steps: int) -> Answer: ...


def our_engine(llm: LLM) -> Generation:
    return Generation(partial(_generate, llm))


def _generate(llm: LLM, prompts: Prompts, room: int) -> Steps:
    """Through the whole loop, with its batching and its choice of tokens."""
    yield from llm._steps(prompts, 1 + room)


class Worker:
    """A peer's process. It is stopped between requests, so that a spinning thread of its takes nobody's core."""

    def __init__(self, setting: Setting) -> None:
        self._name = setting.name
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115 (it lives until close)
        self._process = subprocess.Popen(
            [*setting.program, str(torch.get_num_threads()), *setting.arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            env={**os.environ, **_NO_TELEMETRY, "PYTHONPATH": str(Path(__file__).parent)},
            process_group=0,  # should we die, the system hangs up on a stopped group
        )

    def prefill(self, prompts: Prompts, room: int) -> Answer:
        return self.ask("prefill", room, len(prompts), *chain(*prompts))

    def decode(self, steps: int) -> Answer:
        return self.ask("decode", steps)

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()
        self._log.close()

    def ask(self, *words: object) -> Answer:
        assert self._process.stdout
        _let_our_threads_sleep()
        self._process.send_signal(signal.SIGCONT)
        with suppress(BrokenPipeError):
            print(*words, file=self._process.stdin, flush=True)
        if not (answer := self._process.stdout.readline().split()):
            raise self._failure()
        self._process.send_signal(signal.SIGSTOP)
        return Answer(float(answer[0]), list(map(int, answer[1:])))

    def _failure(self) -> AtbError:
        status = self._process.wait()
        self._log.seek(0)
        return AtbError(f"{self._name} ended with status {status}: {self._log.read()[-500:].strip()}")


def _let_our_threads_sleep() -> None:
    """OpenMP's threads spin for some milliseconds after their last work."""
    for _ in range(_GLANCES):
        before = time.process_time()
        time.sleep(_GLANCE)
        if time.process_time() - before < _GLANCE / 10:
            return
