"""What a step of any model is given, and what each of its layers keeps until the next."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from atb_py.graphs.tracing.traced import record
from atb_py.models.families.lora import LoraBatch
from atb_py.ops.attention.attending import scoring_of
from atb_py.ops.attention.paged_attention import PagedAttention
from atb_py.ops.attention.reshape_and_cache import reshape_and_cache
from atb_py.ops.attention.sequence_attention import Modes


class Batch(NamedTuple):
    """One step's T tokens of B sequences, end to end, with prefill and decode mixed freely. int32 or int64.

    - `token_ids` and `positions` are [T].
    - `query_start_loc` [B + 1] says where each sequence's tokens begin, from 0 to T.
    - `seq_lens` [B] has each sequence's length, the new tokens included.
    - `block_table` [B, any width] has each sequence's blocks of the KV memory.
    - `slots` [T] says where each token's K and V go: block * block size + offset, or -1 for nowhere.

    >>> batch = atb.Batch(  # two new tokens of one sequence, which lies in block 3, with blocks of 16
    ...     token_ids=tensor([504, 3575]),
    ...     positions=tensor([0, 1]),
    ...     query_start_loc=tensor([0, 2]),
    ...     seq_lens=tensor([2]),
    ...     block_table=tensor([[3]]),
    ...     slots=tensor([48, 49]),
    ... )
    """

    token_ids: Tensor
    positions: Tensor
    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    slots: Tensor


class LayerSpec(NamedTuple):
    """What one layer keeps between steps. One that reads another layer's K and V keeps nothing."""

    paged: tuple[tuple[int, int], ...] = ()  # the heads and the width of what a token leaves: K and V, or a latent
    dtype: torch.dtype = torch.float32  # of the paged tensors
    window: int | None = None  # it reads only so many of the last tokens
    states: tuple[tuple[int, ...], ...] = ()  # the shapes of the fp32 tensors that a sequence has

    @property
    def bytes_per_token(self) -> int:
        return sum(map(math.prod, self.paged)) * self.dtype.itemsize

    @property
    def bytes_per_sequence(self) -> int:
        return sum(map(math.prod, self.states)) * torch.float32.itemsize


# For each layer, its paged tensors as [blocks, block size, heads, width], with any strides but the last, and then its
# states as [rows, ...].
KVMemory = Sequence[Sequence[Tensor]]


class Step(NamedTuple):
    batch: Batch
    kv: KVMemory
    lora: LoraBatch | None = None
    window_table: Tensor | None = None  # like the batch's block_table and slots, for the layers that have a window
    window_slots: Tensor | None = None
    state_ids: Tensor | None = None  # [B]: each sequence's row of the states; -1 for none
    rope_lengths: Tensor | None = None  # [T]: the length that a token's rope is scaled for; by default up to itself

    def places(self, window: int | None) -> tuple[Tensor, Tensor]:
        """The block table and the slots of a layer."""
        if window and self.window_table is not None and self.window_slots is not None:
            return self.window_table, self.window_slots
        return self.batch.block_table, self.batch.slots

    def store(self, memory: Sequence[Tensor], k: Tensor, v: Tensor, window: int | None) -> tuple[Tensor, ...]:
        """Adds the new tokens' K and V to a layer's memory, and gives those."""
        keys, values = memory
        return reshape_and_cache(k, v, keys, values, self.places(window)[1])

    def attend(
        self,
        q: Tensor,
        keys: Tensor,
        values: Tensor,
        window: int | None,
        *,
        scale: float | None = None,
        soft_cap: float | None = None,
        **modes: Tensor | None,
    ) -> Tensor:
        """`modes` are PagedAttention's optional inputs, such as sinks and ALiBi's slopes."""
        op = PagedAttention(scoring_of(scale, True, window, soft_cap=soft_cap), may_scale=True)
        places = (self.places(window)[0], self.batch.seq_lens, None, self.batch.query_start_loc)
        return record(op, q, keys, values, *places, *Modes(**modes))[0]
