"""Memory planning: lifetimes, then offsets in one arena.

Buffers whose lifetimes do not meet share a slot. That is decided once for a program; at each size, a slot is as
large as its largest buffer, and the slots lie end to end.
"""

import heapq
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from atb_py.graphs.ir.constants import Constant
from atb_py.graphs.ir.sizes import evaluate
from atb_py.kernels.schedule import ALIGNMENT
from atb_py.tiling.base.platform import round_up


@dataclass(eq=False)
class Buffer:
    """One of the call's tensors, a constant, or else a temporary in the arena."""

    nbytes: int
    tensor: int | None = None
    constant: Constant | None = None
    written: bool = False  # in place
    first_step: int | None = None
    last_step: int = 0

    @property
    def temporary(self) -> bool:
        return self.tensor is None and self.constant is None

    def touch(self, step: int) -> None:
        self.first_step, self.last_step = step if self.first_step is None else self.first_step, step


class Arena:
    def __init__(self, buffers: Iterable[Buffer], *, reuse: bool) -> None:
        self.slot_of: dict[Buffer, int] = {}
        self._sizes: list[set[int]] = []  # the distinct, perhaps symbolic, sizes of each slot's buffers
        free: dict[int, deque[int]] = {}  # slots, by their size in the call being compiled
        busy: list[tuple[int, int, int]] = []  # last step, slot, size
        for buffer in sorted(buffers, key=lambda buffer: buffer.first_step or 0):
            while reuse and busy and busy[0][0] < (buffer.first_step or 0):
                _, slot, size = heapq.heappop(busy)
                free.setdefault(size, deque()).append(slot)
            need = evaluate(buffer.nbytes)
            if free:
                # The tightest slot that fits; failing that, the one that grows least.
                size = min(free, key=lambda size: (size < need, abs(size - need)))
                slot = (free[size] if len(free[size]) > 1 else free.pop(size)).popleft()
            else:
                size, slot = 0, len(self._sizes)
                self._sizes.append(set())
            heapq.heappush(busy, (buffer.last_step, slot, max(need, size)))
            self._sizes[slot].add(buffer.nbytes)
            self.slot_of[buffer] = slot

    def offsets(self, values: Sequence[int]) -> list[int]:
        """Where each slot begins under these values of the symbols, and lastly the size of the arena."""
        sizes = (round_up(max(evaluate(size, values) for size in slot), ALIGNMENT) for slot in self._sizes)
        return list(accumulate(sizes, initial=0))
