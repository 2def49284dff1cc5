"""A batch's lengths on the host, where torch_npu's attention wants them.

`LLM` and the vLLM plug-in hand them over. For any other caller, all layers of a step share one wait.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate, chain

import torch
from torch import Tensor

from atb_py.errors import AtbError
from atb_py.kernels.accelerator.ascend.library import torch_npu
from atb_py.kernels.known_values import known_values
from atb_py.kernels.lowering import Lowering
from atb_py.tiling.base.view import View


def emit_lengths(emit: Lowering, kv_lens: View, q_lens: View | None, query_start_loc: View | None) -> "Lengths":
    lengths = Lengths(given=all(map(emit.is_given, filter(None, (kv_lens, q_lens, query_start_loc)))))
    emit.call("torch: lengths to the host", lengths, kv_lens, q_lens, query_start_loc)
    return lengths


class Lengths(threading.local):
    """A step of a plan, which holds what it last read on this thread."""

    keys: list[int]
    starts: list[int]  # of each sequence's queries, and then their end
    tensors: tuple[Tensor | None, ...]

    def __init__(self, *, given: bool) -> None:
        self.only_enqueues = given  # they can then be read before each replay, and not within the graph
        self._frozen = False

    def __call__(self, *tensors: Tensor | None) -> None:
        if self._frozen:
            return
        if torch_npu().npu.is_current_stream_capturing():
            raise AtbError("paged attention on npu reads its lengths on the host, so only `plan.bind` can capture it")
        kv_lens, q_lens, query_start_loc = self.tensors = tensors
        assert kv_lens is not None
        values = self._values([tensor for tensor in tensors if tensor is not None])
        self.keys, rest = values[: len(kv_lens)], values[len(kv_lens) :]
        counts = [1] * len(kv_lens) if q_lens is None else rest
        self.starts = [0, *accumulate(counts)] if query_start_loc is None else rest

    def _values(self, vectors: list[Tensor]) -> list[int]:
        known = [values for vector in vectors if (values := known_values(vector)) is not None]
        if self.only_enqueues and len(known) == len(vectors):
            return [*chain(*known)]
        return torch.cat([vector.long() for vector in vectors]).tolist()

    def clamped(self, tokens: int, room: int) -> Iterator[tuple[int, int, int]]:
        """Each sequence's first token, their end and its count of keys, within the tensors whatever was read."""
        end = 0
        for start, stop, keys in zip(self.starts, self.starts[1:], self.keys, strict=False):
            first = min(max(start, end), tokens)
            end = min(max(stop, first), tokens)
            yield first, end, min(max(keys, 0), room)

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """For a capture, which repeats the last run."""
        self._frozen = True
        try:
            yield
        finally:
            self._frozen = False
