"""LLM's own memory of what it has read: sequences borrow from it, and share where they begin alike."""

from collections.abc import Sequence
from itertools import accumulate, takewhile
from operator import add, le

import torch

from atb_py.errors import AtbError, expect
from atb_py.kernels.devices import backend_for
from atb_py.models.decoder import Decoder
from atb_py.models.generation.chain import BLOCK_SIZE, Chain
from atb_py.models.generation.layout import Layout, Units
from atb_py.models.generation.shelves import Blocks, Loan, Rows, Shelf
from atb_py.models.peers import poll

_DEFAULT_SEQUENCES = 64
_USUAL_TOKENS = 1024


class KVPool:
    """For one thread at a time. Its bytes are divided between the kinds of memory that the model's layers need."""

    def __init__(self, decoder: Decoder, size: int | None, *, reuse: bool = True) -> None:
        backend, self.reuse = backend_for(decoder.device), reuse
        self.layout = layout = layout_of(decoder)
        least, memory = layout.bytes_for(1), backend.memory_size()
        if size is None:
            size = default_size(decoder)
        wanted = f"an int from {least} (one block) to {memory} (the memory that this process may have)"
        expect(isinstance(size, int) and least <= size <= memory, "kv_cache_bytes", wanted, repr(size))
        self.size = min(poll(decoder._ranks, decoder.device, size))  # so that ranks admit alike
        self.longest = layout.longest(self.size)
        try:
            with torch.inference_mode(False):
                self._buffer = backend.empty((self.size + layout.padding,), torch.uint8)
        except (MemoryError, RuntimeError):
            raise AtbError(f"kv_cache_bytes: there is no room for {size} bytes; give fewer") from None
        self._divide(layout.divide(self.size, min(_USUAL_TOKENS, self.longest)))

    def _divide(self, units: Units) -> None:
        with torch.inference_mode(False):
            self.memory, self._states = self.layout.carve(self._buffer, units)
        self.units = units
        self.clear()

    def clear(self) -> None:
        blocks, window_blocks, rows = self.units
        self.shelves: list[Shelf] = [Blocks(blocks, 0)] if blocks else []
        if window_blocks:
            self.shelves.append(Blocks(window_blocks, len(self.shelves), self.layout.window, self.layout.span))
        if rows:
            self.shelves.append(Rows(rows, self._states, reuse=self.reuse))

    def suit(self, limits: Sequence[int]) -> None:
        """While nothing is lent, for the sequences that wait: long ones need blocks, and many need windows or rows.

        Another division forgets all that was read, so it must let many more of them run.
        """
        if len(self.shelves) > 1 and (seats := self._seats(self.units, limits)) < len(limits):
            units = self.layout.divide(self.size, min(limits[0], self.longest))
            if 3 * self._seats(units, limits) > 4 * seats:
                self._divide(units)

    def _seats(self, units: Units, limits: Sequence[int]) -> int:
        totals = accumulate(map(self.layout.needs, limits), lambda a, b: Units(*map(add, a, b)))
        return len([*takewhile(lambda total: all(map(le, total, units)), totals)])

    def loan_for(self, chain: Chain, limit: int, *, fresh: bool = False) -> Loan:
        """Its last token must be run in any case, for the logits. With `fresh`, all must."""
        keys = chain.keys(len(chain.tokens) - 1) if self.reuse and not fresh else []
        starts = [shelf.starts(keys) for shelf in self.shelves]
        return Loan(limit, keys[: max(set.intersection(*starts))], max(starts[0]))

    def lend(self, chain: Chain, loan: Loan) -> bool:
        if not all(shelf.has_room(loan) for shelf in self.shelves):
            return False
        for shelf in self.shelves:
            shelf.lend(chain, loan)
        chain.cached = len(loan.known) * BLOCK_SIZE
        return True

    def extend(self, chain: Chain, most: int) -> int:
        """Makes room for its next tokens, and gives their number: at least one."""
        end = chain.cached + most
        for shelf in reversed(self.shelves):  # rows only set a limit, so they go before any block is taken
            end = shelf.extend(chain, end)
        return end - chain.cached

    def settle(self, chain: Chain) -> None:
        """After a step: what it has read is for good."""
        for shelf in self.shelves:
            shelf.settle(chain, share=self.reuse)

    def take_back(self, chain: Chain) -> None:
        for shelf in self.shelves:
            shelf.take_back(chain)
        chain.tables, chain.row, chain.cached = [], None, 0


def layout_of(decoder: Decoder) -> Layout:
    by_layers = backend_for(decoder.device).counts_free_memory  # where untouched memory is not spared anyway
    return Layout(decoder.layer_specs, decoder._config.context_length, by_layers=by_layers)


def default_size(decoder: Decoder) -> int:
    """Reuse fills the pool in time, so it must fit beside the weights and leave room for the steps."""
    backend, layout = backend_for(decoder.device), layout_of(decoder)
    memory = backend.memory_size()
    room = memory // 2 if backend.counts_free_memory else min(memory // 4, (memory - decoder._weight_bytes) // 2)
    return max(min(_DEFAULT_SEQUENCES * layout.bytes_for(decoder._config.context_length), room), layout.bytes_for(1))
