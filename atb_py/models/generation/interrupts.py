"""Holds Ctrl-C back while state that other calls share is half changed."""

import signal
import threading
from typing import Any


class uninterrupted:
    """An interrupt that comes within takes effect at the end. Python interrupts only its main thread."""

    def __enter__(self) -> None:
        self._caught: list[Any] = []
        is_main = threading.current_thread() is threading.main_thread()
        self._handler = signal.getsignal(signal.SIGINT) if is_main else None
        if callable(self._handler):
            signal.signal(signal.SIGINT, lambda *event: self._caught.append(event))

    def __exit__(self, *_: object) -> None:
        if callable(self._handler):
            signal.signal(signal.SIGINT, self._handler)
            if self._caught:
                self._handler(*self._caught[0])
