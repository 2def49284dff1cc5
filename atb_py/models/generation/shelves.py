"""Who holds which blocks and rows, and what those that nobody holds still contain."""

import heapq
from abc import ABC, abstractmethod
from collections import Counter, OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from atb_py.models.generation.chain import BLOCK_SIZE, Chain, Row, Table, blocks_for
from atb_py.models.generation.interrupts import uninterrupted

_TEMPLATE_TOKENS = 8  # of a prompt's last tokens, so many may be spelled otherwise once the turn is history


class Loan(NamedTuple):
    """What a sequence asks for."""

    limit: int  # of its tokens
    known: list[bytes]  # the keys of the blocks that it need not read
    seen: int = 0  # blocks with which an earlier sequence began too, whether or not it left enough to skip them


class Shelf(ABC):
    """One kind of memory. A unit that nobody holds keeps its key and its content until its room is needed."""

    def __init__(self, count: int) -> None:
        self.count, self.holders = count, Counter[int]()
        self._untouched = 0  # this unit and all after it
        self._empty: list[int] = []  # a heap: the lowest go first, so the same pages are used again
        self._by_key: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._idle = OrderedDict[int, None]()  # those with a key and no holder, the longest unused first

    @abstractmethod
    def starts(self, keys: Sequence[bytes]) -> set[int]:
        """The numbers of these blocks that a sequence could skip, for all that this shelf has."""

    @abstractmethod
    def has_room(self, loan: Loan) -> bool:
        """For the sequence to reach its limit without ever waiting again."""

    @abstractmethod
    def lend(self, chain: Chain, loan: Loan) -> None: ...

    @abstractmethod
    def extend(self, chain: Chain, end: int) -> int:
        """Makes room for a step up to this length, or else up to the one that it gives."""

    @abstractmethod
    def settle(self, chain: Chain, *, share: bool) -> None:
        """After a step whose tokens are for good. With `share`, others may find what it has read."""

    @abstractmethod
    def take_back(self, chain: Chain) -> None: ...

    def _take(self) -> int:
        if not self._empty and self._untouched == self.count:
            self._forget(self._key_of[next(iter(self._idle))])
        unit = heapq.heappop(self._empty) if self._empty else self._untouched
        self._untouched = max(self._untouched, unit + 1)
        return self._hold(unit)

    def _hold(self, unit: int) -> int:
        self._idle.pop(unit, None)
        self.holders[unit] += 1
        return unit

    def _release(self, unit: int) -> None:
        if _count_down(self.holders, unit):
            return
        if unit in self._key_of:
            self._idle[unit] = None
        else:
            heapq.heappush(self._empty, unit)

    def _name(self, unit: int, key: bytes) -> None:
        if self._by_key.setdefault(key, unit) == unit:
            self._key_of[unit] = key

    def _forget(self, key: bytes) -> None:
        """Empties an idle unit."""
        unit = self._by_key.pop(key)
        del self._key_of[unit], self._idle[unit]
        heapq.heappush(self._empty, unit)


class Blocks(Shelf):
    """A sequence takes all of its blocks at once, unless a window lets it do with fewer.

    Then it is promised a `span` of them, which it takes and leaves as it goes. Blocks that it shares count towards
    that in full, as to leave one frees nothing while another sequence holds it.
    """

    def __init__(self, count: int, place: int, window: int = 0, span: int = 0) -> None:
        super().__init__(count)
        self._place, self._window, self._span = place, window, span  # its place is among a chain's tables
        self._lasting, self._promised = Counter[int](), 0

    @property
    def _free(self) -> int:
        return self.count - len(self._lasting) - self._promised

    def _first(self, cached: int) -> int:
        """The first block that is still needed, even to read the last token again."""
        return max(cached - self._window, 0) // BLOCK_SIZE if self._window else 0

    def starts(self, keys: Sequence[bytes]) -> set[int]:
        starts, gap = {0}, -1
        for i, key in enumerate(keys):
            if key not in self._by_key:
                gap = i
                if not self._window:
                    break
            elif gap < self._first((i + 1) * BLOCK_SIZE):
                starts.add(i + 1)
        return starts

    def _found(self, loan: Loan) -> tuple[int, list[int]]:
        first = self._first(len(loan.known) * BLOCK_SIZE)
        return first, [self._by_key[key] for key in loan.known[first:]]

    def _slides(self, first: int, loan: Loan) -> bool:
        return bool(self._window) and blocks_for(loan.limit) - first > self._span

    def has_room(self, loan: Loan) -> bool:
        first, found = self._found(loan)
        if self._slides(first, loan):
            return self._span <= self._free
        return blocks_for(loan.limit) - first - sum(block in self._lasting for block in found) <= self._free

    def lend(self, chain: Chain, loan: Loan) -> None:
        first, found = self._found(loan)
        chain.tables.append(table := Table([0] * first + [*map(self._hold, found)], first, len(loan.known)))
        if self._slides(first, loan):
            self._promise(table)
        else:
            table.blocks += [self._take() for _ in range(len(loan.known), blocks_for(loan.limit))]
            self._lasting.update(table.blocks[first:])

    def _promise(self, table: Table) -> None:
        promised = max(self._span, len(table.blocks) - table.first)
        self._promised += promised - table.promised
        table.promised = promised

    def extend(self, chain: Chain, end: int) -> int:
        """A long step borrows what is promised to nobody, and has left as many behind when it ends."""
        table = chain.tables[self._place]
        if end > len(table.blocks) * BLOCK_SIZE:
            with uninterrupted():
                last = min(blocks_for(end), table.first + table.promised + self._free)
                table.blocks += [self._take() for _ in range(len(table.blocks), last)]
                self._promise(table)
        return min(end, len(table.blocks) * BLOCK_SIZE)

    def settle(self, chain: Chain, *, share: bool) -> None:
        table = chain.tables[self._place]
        if share and chain.cached // BLOCK_SIZE > table.named:
            keys = chain.keys(chain.cached)
            for block, key in zip(table.blocks[table.named :], keys[table.named :], strict=False):
                self._name(block, key)
            table.named = len(keys)
        if table.promised and (first := self._first(chain.cached)) > table.first:
            for block in table.blocks[table.first : first]:
                self._release(block)
            table.first = first
            self._promise(table)

    def take_back(self, chain: Chain) -> None:
        """From the end, which is thus evicted first: a block is of no use without those before it."""
        table = chain.tables[self._place]
        self._promised -= table.promised
        for block in reversed(table.blocks[table.first :]):
            self._release(block)
            if not table.promised:
                _count_down(self._lasting, block)


class Rows(Shelf):
    """A state sums up all tokens so far, and cannot be cut back. So idle rows keep copies, from the ends of blocks.

    A sequence leaves one from where it parts from an earlier sequence, one from the end of its prompt, and its latest.
    """

    def __init__(self, count: int, states: Sequence[Tensor], *, reuse: bool) -> None:
        super().__init__(count)
        self._states, self._reuse = states, reuse

    def starts(self, keys: Sequence[bytes]) -> set[int]:
        return {0, *(i + 1 for i, key in enumerate(keys) if key in self._by_key)}

    def has_room(self, loan: Loan) -> bool:
        return len(self.holders) < self.count

    def lend(self, chain: Chain, loan: Loan) -> None:
        source = self._by_key[loan.known[-1]] if loan.known else None
        if source is not None:
            self._idle.move_to_end(source)
        chain.row = Row(self._take())
        if source is not None:
            self._copy(source, chain.row.index)
        if self._reuse and loan.limit > len(chain.tokens) + 1:  # a stop costs a step, too much beside a single one
            blocks = loan.seen, (len(chain.tokens) - _TEMPLATE_TOKENS) // BLOCK_SIZE
            chain.row.stops = frozenset(count * BLOCK_SIZE for count in blocks)

    def extend(self, chain: Chain, end: int) -> int:
        assert chain.row
        return min([end, *(stop for stop in chain.row.stops if stop > chain.cached)])

    def settle(self, chain: Chain, *, share: bool) -> None:
        if not share or chain.cached % BLOCK_SIZE or len(self.holders) == self.count:
            return
        row, key = chain.row, chain.keys(chain.cached)[-1]
        assert row
        if key in self._by_key:
            return
        if row.latest in self._by_key:
            self._forget(row.latest)
        row.latest = b"" if chain.cached in row.stops else key
        self._copy(row.index, copy := self._take())
        self._name(copy, key)
        self._release(copy)

    def take_back(self, chain: Chain) -> None:
        assert chain.row
        self._release(chain.row.index)

    def _copy(self, source: int, target: int) -> None:
        for stack in self._states if source != target else ():
            stack[:, target] = stack[:, source]


def _count_down(counts: Counter[int], unit: int) -> int:
    """Gives what is left. At 0 the unit is dropped, so that the counter's length is that of the units in use."""
    counts[unit] -= 1
    return counts[unit] or counts.pop(unit)
