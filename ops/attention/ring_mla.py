"""RingMLA: DeepSeek's prefill over one part of the keys, merged with the result over the parts before it."""

from dataclasses import dataclass
from typing import Any

from atb_py.ops.attention.layouts import head_counts
from atb_py.ops.attention.ragged_attention import RaggedAttention
from atb_py.ops.attention.sequence_attention import Modes
from atb_py.ops.base import checks as check
from atb_py.ops.base.enums import InputLayout
from atb_py.ops.base.op import Composed, Emitter, Value
from atb_py.ops.base.param import Binding, Choice, Param, unsupported
from atb_py.ops.movement.transpose import Transpose
from atb_py.tiling.attention.scoring import Scoring
from atb_py.tiling.base.spec import DType


class RingMLAParam(Param):
    """q_nope [T, H, D], q_rope [T, H, R], k_nope [Tk, G, D], k_rope [Tk, G, R], v [Tk, G, Dv], mask, seq_len [B] or
    [2, B], {prev_out [T, H, Dv], prev_lse [H, T]} -> out [T, H, Dv], lse fp32 [H, T].

    CALC_TYPE_DEFAULT merges with an earlier result over other keys. With MASK_TYPE_TRIU, query i sees the keys up to
    i, however many there are; the mask is a fixed tile, and is not read. Without keys, the lse is -inf or prev_lse.

    >>> first = atb.Operation(atb.RingMLAParam(calc_type=1, head_num=2, kv_head_num=1, qk_scale=0.25))
    >>> q, keys = (ones(3, 2, 8), ones(3, 2, 4)), (ones(3, 1, 8), ones(3, 1, 4), ones(3, 1, 6))
    >>> out, lse = first.forward([*q, *keys, ones(1), tensor([3])])
    >>> out.shape, lse.shape
    (torch.Size([3, 2, 6]), torch.Size([2, 3]))
    """

    class CalcType(Choice):
        CALC_TYPE_DEFAULT = 0
        CALC_TYPE_FISRT_RING = 1  # as ATB 8.5 spells it
        CALC_TYPE_FIRST_RING = 1
        CALC_TYPE_MAX = 2

    class KernelType(Choice):
        KERNELTYPE_DEFAULT = 0
        KERNELTYPE_HIGH_PRECISION = 1

    class MaskType(Choice):
        NO_MASK = 0
        MASK_TYPE_TRIU = 1

    calc_type: CalcType = CalcType.CALC_TYPE_DEFAULT
    head_num: int = 0
    kv_head_num: int = 0
    qk_scale: float = 1.0
    kernel_type: KernelType = KernelType.KERNELTYPE_HIGH_PRECISION
    mask_type: MaskType = MaskType.MASK_TYPE_TRIU
    input_layout: InputLayout = InputLayout.TYPE_BSND

    def _bind(self) -> Binding:
        self._only_default("input_layout", within="packed sequences")
        if self.calc_type == self.CalcType.CALC_TYPE_MAX:
            raise unsupported("calc_type", self.calc_type)
        op = RingMLA(*head_counts(self.head_num, self.kv_head_num), self.qk_scale, bool(self.mask_type))
        return Binding(op, op.inputs[:7] if self.calc_type else op.inputs)


@dataclass(frozen=True)
class RingMLA(Composed):
    inputs = ("q_nope", "q_rope", "k_nope", "k_rope", "v", "mask", "seq_len", "prev_out", "prev_lse")
    optional = ("prev_out", "prev_lse")

    heads: int
    kv_heads: int
    scale: float
    causal: bool

    @property
    def output_count(self) -> int:
        return 2

    def compose(self, emit: Emitter, *inputs: Any) -> list[Value]:
        q_nope, q_rope, k_nope, k_rope, v, _, seq_len, prev_out, prev_lse = inputs
        check.shape("q_nope", q_nope.spec, "tokens", self.heads, "width")
        check.shape("k_nope", k_nope.spec, "keys", self.kv_heads, "width")
        turn = Transpose((1, 0))
        if prev_lse:
            check.shape("prev_lse", prev_lse.spec, self.heads, q_nope.shape[0])
            [prev_lse] = emit(turn, prev_lse)
        attention = RaggedAttention(Scoring(self.scale, self.causal, top_left=True), lse=DType.FLOAT32)
        modes = Modes(q_rope=q_rope, k_rope=k_rope, prev_out=prev_out, prev_lse=prev_lse)
        out, lse = emit(attention, q_nope, k_nope, v, seq_len, *modes)
        return [out, *emit(turn, lse)]
