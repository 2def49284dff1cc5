"""LLM's own KV memory: blocks that sequences borrow."""

import heapq
import threading
from typing import Any

import torch

from atb_py.errors import expect
from atb_py.kernels.devices import backend_for
from atb_py.models.decoder import KVSpec
from atb_py.models.peers import poll
from atb_py.ops.collectives.collective import Ranks
from atb_py.tiling.base.platform import ceil_div

BLOCK_SIZE = 32

_DEFAULT_SEQUENCES = 64
_ALONE = Ranks()


class KVPool:
    def __init__(
        self, spec: KVSpec, device: torch.device, context_length: int, size: int | None, ranks: Ranks = _ALONE
    ) -> None:
        self.block_bytes = BLOCK_SIZE * spec.bytes_per_token
        memory = backend_for(device).memory_size()
        if size is None:
            size = min(_DEFAULT_SEQUENCES * blocks_for(context_length) * self.block_bytes, memory // 4)
        wanted = f"an int from {self.block_bytes} (one block) to {memory} (the device's memory)"
        expect(isinstance(size, int) and self.block_bytes <= size <= memory, "kv_cache_bytes", wanted, repr(size))
        self.blocks = min(poll(ranks, device, size // self.block_bytes))  # so that ranks admit the same requests
        # One tensor, as each argument costs every step some checks. It is indexed [layer][K or V], but blocks are
        # its slowest axis: on CPU, those that no sequence has used take no memory. A head's keys lie together.
        shape = (self.blocks, spec.layers, 2, spec.kv_heads, BLOCK_SIZE, spec.head_dim)
        with torch.inference_mode(False):
            self.memory: Any = backend_for(device).empty(shape, spec.dtype).permute(1, 2, 0, 4, 3, 5)
        self._free = list(range(self.blocks))  # a heap: the lowest go first, so the same pages are used again
        self._lock = threading.RLock()  # the garbage collector may close a stream while this thread holds it

    def take(self, count: int) -> list[int] | None:
        with self._lock:
            return [heapq.heappop(self._free) for _ in range(count)] if count <= len(self._free) else None

    def give_back(self, blocks: list[int]) -> None:
        with self._lock:
            while blocks:
                heapq.heappush(self._free, blocks.pop())


def blocks_for(tokens: int) -> int:
    return ceil_div(tokens, BLOCK_SIZE)
