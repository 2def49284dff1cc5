"""How long the latest calls of `Operation.forward` took, in nanoseconds."""

import threading
from collections import defaultdict, deque

_KEPT = 1000


class _RunTimes(threading.local):
    def __init__(self) -> None:
        self.by_name: defaultdict[str, deque[int]] = defaultdict(lambda: deque(maxlen=_KEPT))


of_thread = _RunTimes()
