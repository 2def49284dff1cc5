"""Lets the threads that wait for tokens take turns at stepping, so that all share one batch and none is started."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from atb_py.errors import AtbError
from atb_py.models.generation.request import Request
from atb_py.models.generation.scheduler import Scheduler


class Turns:
    """A step serves every request, even a stream that nobody is reading. So whoever waits for memory will get it."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._process, self._stepped = os.getpid(), threading.Condition()
        self._stepping: int | None = None  # the thread whose turn it is

    @contextmanager
    def running(self, requests: Sequence[Request]) -> Iterator[None]:
        self._notice_fork()
        try:
            self._scheduler.arrivals.extend(requests)
            yield
        finally:  # takes no lock, as the garbage collector may close a stream at any point of any thread
            for request in requests:
                request.abandoned = True

    def wait(self, request: Request, ready: Callable[[], object] = bool) -> None:
        """Until the request has ended, or `ready`, which is called between steps, says so."""
        self._notice_fork()
        me = threading.get_ident()
        if self._stepping == me:
            raise AtbError("the LLM was called from within one of its own steps")
        while not (request.ended or ready()):
            try:
                with self._stepped:
                    if self._stepping is not None:
                        self._stepped.wait()
                        continue
                    self._stepping = me
                self._scheduler.step()
            finally:
                if self._stepping == me:
                    with self._stepped:
                        self._stepping = None
                        self._stepped.notify_all()
        if request.error:
            raise request.error

    def _notice_fork(self) -> None:
        if self._process != os.getpid():
            if self._stepping is not None:
                self._scheduler.abandon_all()
            self._process, self._stepped, self._stepping = os.getpid(), threading.Condition(), None
