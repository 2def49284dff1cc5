"""LLM's own KV memory: blocks that sequences borrow, and share where they begin alike."""

import heapq
from array import array
from collections import Counter, OrderedDict
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any

import torch

from atb_py.errors import AtbError, expect
from atb_py.kernels.devices import backend_for
from atb_py.models.decoder import Decoder
from atb_py.models.peers import poll
from atb_py.tiling.base.platform import ceil_div

BLOCK_SIZE = 32

_DEFAULT_SEQUENCES = 64


@dataclass(eq=False)
class Chain:
    """A sequence's tokens, and the blocks that hold their K and V."""

    tokens: list[int]
    salt: bytes = b""  # whatever else K and V depend on
    cached: int = 0  # tokens whose K and V are in the blocks
    blocks: list[int] = field(default_factory=list)
    shared: int = 0  # the blocks that the pool has been told the content of
    _keys: list[bytes] = field(default_factory=list)

    def keys(self, tokens: int) -> list[bytes]:
        """For each whole block within so many tokens, a digest of it and of all that comes before it."""
        for start in range(len(self._keys) * BLOCK_SIZE, tokens - BLOCK_SIZE + 1, BLOCK_SIZE):
            before = self._keys[-1] if self._keys else sha256(self.salt).digest()
            self._keys.append(sha256(before + array("i", self.tokens[start : start + BLOCK_SIZE]).tobytes()).digest())
        return self._keys[: tokens // BLOCK_SIZE]


class KVPool:
    """For one thread at a time. A block that nobody uses keeps its content until its room is needed."""

    def __init__(self, decoder: Decoder, size: int | None, *, reuse: bool = True) -> None:
        spec, backend = decoder.kv_spec, backend_for(decoder.device)
        self.block_bytes, self.reuse, memory = block_bytes(decoder), reuse, backend.memory_size()
        if size is None:
            size = _default_size(decoder, memory)
        wanted = f"an int from {self.block_bytes} (one block) to {memory} (the memory that this process may have)"
        expect(isinstance(size, int) and self.block_bytes <= size <= memory, "kv_cache_bytes", wanted, repr(size))
        self.blocks = min(poll(decoder._ranks, decoder.device, size // self.block_bytes))  # so that ranks admit alike
        # One tensor, as each argument costs every step some checks. It is indexed [layer][K or V], but blocks are
        # its slowest axis: on CPU, those that no sequence has used take no memory. A head's keys lie together.
        shape = (self.blocks, spec.layers, 2, spec.kv_heads, BLOCK_SIZE, spec.head_dim)
        try:
            with torch.inference_mode(False):
                self.memory: Any = backend.empty(shape, spec.dtype).permute(1, 2, 0, 4, 3, 5)
        except (MemoryError, RuntimeError):
            raise AtbError(f"kv_cache_bytes: there is no room for {size} bytes; give fewer") from None
        self.clear()

    def clear(self) -> None:
        self._untouched = 0  # this block and all after it
        self._empty: list[int] = []  # a heap: the lowest go first, so the same pages are used again
        self._users = Counter[int]()
        self._by_key: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._idle = OrderedDict[int, None]()  # those with a key and no user, the longest unused first

    def known(self, chain: Chain) -> list[int]:
        """The blocks that hold its beginning. Its last token must be run in any case, for the logits."""
        found: list[int] = []
        for key in chain.keys(len(chain.tokens) - 1) if self.reuse else ():
            if key not in self._by_key:
                break
            found.append(self._by_key[key])
        return found

    def lend(self, chain: Chain, limit: int, known: list[int]) -> bool:
        """All the blocks that it may come to need, so that it never has to wait again."""
        needed = blocks_for(limit) - len(known)
        if needed + sum(block in self._idle for block in known) > self.blocks - len(self._users):
            return False
        for block in known:
            self._idle.pop(block, None)
        chain.blocks = known + [self._take() for _ in range(needed)]
        chain.shared, chain.cached = len(known), len(known) * BLOCK_SIZE
        self._users.update(chain.blocks)
        return True

    def _take(self) -> int:
        if self._empty:
            return heapq.heappop(self._empty)
        if self._untouched < self.blocks:
            self._untouched += 1
            return self._untouched - 1
        block, _ = self._idle.popitem(last=False)
        del self._by_key[self._key_of.pop(block)]
        return block

    def share(self, chain: Chain) -> None:
        """Lets others find the blocks that it has filled."""
        if self.reuse and chain.cached // BLOCK_SIZE > chain.shared:
            keys = chain.keys(chain.cached)
            for key, block in zip(keys[chain.shared :], chain.blocks[chain.shared :], strict=False):
                if self._by_key.setdefault(key, block) == block:
                    self._key_of[block] = key
            chain.shared = len(keys)

    def take_back(self, chain: Chain) -> None:
        """From the end, which is thus evicted first: a block is of no use without those before it."""
        while chain.blocks:
            block = chain.blocks.pop()
            self._users[block] -= 1
            if self._users[block]:
                continue
            del self._users[block]
            if block in self._key_of:
                self._idle[block] = None
            else:
                heapq.heappush(self._empty, block)


def _default_size(decoder: Decoder, memory: int) -> int:
    """Reuse fills the pool in time, so it must fit beside the weights, which have yet to be read."""
    plenty = _DEFAULT_SEQUENCES * blocks_for(decoder._config.context_length) * block_bytes(decoder)
    spare = max((memory - decoder._weight_bytes) // 2, block_bytes(decoder))
    return min(plenty, memory // 4, spare)


def block_bytes(decoder: Decoder) -> int:
    return BLOCK_SIZE * decoder.kv_spec.bytes_per_token


def blocks_for(tokens: int) -> int:
    return ceil_div(tokens, BLOCK_SIZE)
