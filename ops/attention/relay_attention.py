"""RelayAttention: decoding, where sequences share the keys of a prefix."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from atb_py.kernels.lowering import Lowering
from atb_py.ops.attention.layouts import by_heads, head_counts
from atb_py.ops.attention.paged_attention import PagedAttention
from atb_py.ops.attention.ragged_attention import RaggedAttention
from atb_py.ops.attention.sequence_attention import Modes
from atb_py.ops.base import checks as check
from atb_py.ops.base.op import Composed, Emitter, Op, Value
from atb_py.ops.base.param import Binding, Choice, Param, unsupported
from atb_py.ops.movement.slice import Narrow
from atb_py.ops.movement.views import reshaped
from atb_py.tiling.attention.relay_tables import RelayTablesTiling
from atb_py.tiling.attention.scoring import Scoring
from atb_py.tiling.base.spec import DType, TensorSpec


class RelayAttentionParam(Param):
    """q [B, H*D], k and v [B, S, G*D], k_share and v_share [N, S, G*D], mask, seq_len [B], kv_len [B], share_map [B],
    share_len [N] -> like q.

    Sequence s sees the keys of prefix share_map[s], unless that is -1, and then its own; kv_len counts both. Each
    seq_len is 1, and the mask is not read.

    >>> own, shared = ones(1, 4, 16), ones(1, 9, 16)
    >>> sizes = tensor([1]), tensor([9 + 2]), tensor([0]), tensor([9])
    >>> attend = atb.Operation(atb.RelayAttentionParam(head_num=4, qk_scale=0.25, kv_head_num=2))
    >>> attend.forward([ones(1, 32), own, own, shared, shared, ones(1), *sizes])[0].shape
    torch.Size([1, 32])
    """

    class MaskType(Choice):
        MASK_TYPE_UNDEFINED = 0
        MASK_TYPE_NORM = 1

    head_num: int = 0
    qk_scale: float = 1.0
    kv_head_num: int = 0
    mask_type: MaskType = MaskType.MASK_TYPE_UNDEFINED

    def _bind(self) -> Binding:
        if self.mask_type:
            raise unsupported("mask_type", self.mask_type, because="ATB gives this mask no meaning")
        op = RelayAttention(*head_counts(self.head_num, self.kv_head_num), self.qk_scale)
        return Binding(op, op.inputs)


@dataclass(frozen=True)
class RelayAttention(Composed):
    """The prefixes are read as a paged cache of one block each, and the sequences' own keys are merged in."""

    inputs = ("q", "k", "v", "k_share", "v_share", "mask", "seq_len", "kv_len", "share_map", "share_len")

    heads: int
    kv_heads: int
    scale: float

    def compose(self, emit: Emitter, q: Value, *inputs: Any) -> list[Value]:
        named = zip(self.inputs[1:5], inputs[:4], strict=True)
        k, v, k_share, v_share = (by_heads(emit, name, x, "rows", "keys", heads=self.kv_heads) for name, x in named)
        queries = by_heads(emit, "q", q, "batch", heads=self.heads)
        [tables] = emit(RelayTables(), k, k_share, *inputs[5:])
        batch = tables.shape[1]
        prefix, shared = (emit(Narrow(0, row, 1), tables)[0] for row in (0, 1))
        first = PagedAttention(Scoring(self.scale), dtype=DType.FLOAT32, lse=DType.FLOAT32)
        places = reshaped(emit, prefix, batch, 1), reshaped(emit, shared, batch)
        prev_out, prev_lse = emit(first, queries, k_share, v_share, *places)
        second, [lengths] = RaggedAttention(Scoring(self.scale), padded_keys=True), emit(Narrow(0, 2, 2), tables)
        [out] = emit(second, queries, k, v, lengths, *Modes(prev_out=prev_out, prev_lse=prev_lse))
        return [out if q.spec.rank == 3 else reshaped(emit, out, batch, self.heads * out.shape[2])]


@dataclass(frozen=True)
class RelayTables(Op):
    """Gives [4, batch]: each sequence's prefix, the length of that, and its own counts of queries and of keys.

    k and k_share are taken for their shapes.
    """

    inputs = ("k", "k_share", "seq_len", "kv_len", "share_map", "share_len")
    kernel = RelayTablesTiling

    def infer(self, k: TensorSpec, k_share: TensorSpec, *vectors: TensorSpec) -> list[TensorSpec]:
        for name, spec in zip(self.inputs[2:], vectors, strict=True):
            check.indices(**{name: spec})
            check.shape(name, spec, (k_share if name == "share_len" else k).shape[0])
        return [TensorSpec((4, k.shape[0]), DType.INT64)]

    def reference(self, _k: Tensor, _k_share: Tensor, *vectors: Tensor) -> list[Tensor]:
        seq_len, kv_len, share_map, share_len = (x.long() for x in vectors)
        shared = torch.nn.functional.pad(share_len, (0, 1))[share_map]
        return [torch.stack([share_map, shared, seq_len, kv_len - shared])]

    def lower(self, emit: Lowering, *views: Any) -> None:
        k, k_share, *vectors, out = views
        named = dict(zip(self.inputs[2:], vectors, strict=True))
        emit.launch(RelayTablesTiling(**named, out=out, most_shared=k_share.shape[1], most_own=k.shape[1]))
