"""Keeps a chat template within limits of time and memory.

A template is a stranger's code. Jinja's sandbox keeps it from the system, but not from looping or from swelling, and
a single `'a' * 10**10` cannot be stopped from within. So each conversation is first rendered in a small process that
the system holds to the limits, and only then by transformers.
"""

import atexit
import dataclasses
import inspect
import json
import os
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from atb_py.errors import AtbError

_SECONDS, _MEGABYTES = 2, 256
_PROGRAM = Path(__file__).with_name("template_trial.py")


class _Trials:
    """The process starts on first use, and ends with ours."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def run(self, question: bytes) -> bytes:
        """Gives the process's line, or nothing if a limit ended it."""
        with self._lock:
            answer = b""
            try:
                process = self._running()
                assert process.stdin
                assert process.stdout
                with suppress(BrokenPipeError):
                    process.stdin.write(question)
                    process.stdin.flush()
                answer = process.stdout.readline()
            finally:
                if not answer:  # also after Ctrl-C, when its answer would be taken for the next one's
                    self.stop()
            return answer

    def _running(self) -> "subprocess.Popen[bytes]":
        if self._process is None or self._process.poll() is not None:
            self.stop()
            command = [sys.executable, "-P", str(_PROGRAM), str(_SECONDS), str(_MEGABYTES), *sys.path]
            pipe = subprocess.PIPE
            self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True)
        return self._process

    def stop(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(BrokenPipeError), process:
                process.kill()


_trials = _Trials()
atexit.register(_trials.stop)
os.register_at_fork(after_in_child=_trials.forget)


def try_out(template: str, variables: Mapping[str, Any]) -> None:
    question = json.dumps([template, variables], default=_plain, skipkeys=True)
    if not _trials.run(question.encode() + b"\n"):
        raise AtbError(f"the chat template failed: it took more than {_SECONDS} s of processor time or {_MEGABYTES} MB")


def _plain(value: Any) -> Any:
    """What transformers would show a template of an object."""
    if inspect.isfunction(value) or inspect.ismethod(value):
        from transformers.utils.chat_template_utils import get_json_schema

        return get_json_schema(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    if isinstance(value, Mapping):
        return dict(value)
    return value.model_dump() if hasattr(value, "model_dump") else f"<{type(value).__name__}>"
