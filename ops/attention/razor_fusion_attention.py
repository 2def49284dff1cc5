"""RazorFusionAttention: attention over image tiles and text, where an image token sees only a band of each tile."""

from dataclasses import dataclass

import torch
from torch import Tensor

from atb_py.errors import expect
from atb_py.kernels.lowering import Lowering
from atb_py.ops.attention.attending import Attending
from atb_py.ops.attention.layouts import by_heads, head_counts
from atb_py.ops.base import checks as check
from atb_py.ops.base.op import Composed, Emitter, Value
from atb_py.ops.base.param import Binding, Param
from atb_py.ops.movement.views import reshaped
from atb_py.tiling.attention.scoring import Band, Scoring
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.view import View

_STEP = 128


class RazorFusionAttentionParam(Param):
    """q [B * Sq, D] or [B * Sq, H, D], k and v likewise with Sk -> like q.

    A sequence has `tile_q` tiles of `razor_len` image queries and then `text_q_len` of text, and its keys likewise.
    Text sees all, and is seen by all. A tile goes in steps of 128: an image query in step a sees the image keys, of
    every tile, in the steps above a - pre_tokens / 128 and below a + next_tokens / 128.

    >>> param = atb.RazorFusionAttentionParam(1, 1, 0.25, 128, 128, 128, 1, 1, text_q_len=4, text_kv_len=4)
    >>> atb.Operation(param).forward([*ones(3, 128 + 4, 16)])[0].shape
    torch.Size([132, 16])
    """

    head_num: int = 1
    kv_head_num: int = 1
    qk_scale: float = 1.0
    razor_len: int = 0
    pre_tokens: int = 0
    next_tokens: int = 0
    tile_q: int = 0
    tile_kv: int = 0
    text_q_len: int = 0
    text_kv_len: int = 0

    def _bind(self) -> Binding:
        for name, value in list(self)[3:]:
            expect(0 <= value < 2**31, name, "from 0 to 2^31 - 1", value)
            expect(value % _STEP == 0 or not name.endswith("tokens"), name, f"a multiple of {_STEP}", value)
        image = self.razor_len * self.tile_q, self.razor_len * self.tile_kv
        queries, keys = image[0] + self.text_q_len, image[1] + self.text_kv_len
        expect(queries and keys, "razor_len, the tiles and the text", "some queries and some keys", (queries, keys))
        band = Band(self.razor_len, _STEP, self.pre_tokens // _STEP, self.next_tokens // _STEP, *image)
        attention = BandedAttention(Scoring(self.qk_scale, band=band))
        op = RazorFusionAttention(attention, *head_counts(self.head_num, self.kv_head_num), queries, keys)
        return Binding(op, op.inputs)


@dataclass(frozen=True)
class BandedAttention(Attending):
    """On [batch, length, heads, width]."""

    inputs = ("q", "k", "v")

    def infer(self, q: TensorSpec, k: TensorSpec, v: TensorSpec) -> list[TensorSpec]:
        check.floats(q=q, k=k, v=v)
        check.shape("k", k, q.shape[0], "keys", "KV heads", q.shape[3])
        self.check_heads(q.shape[2], k.shape[2], None, None)
        return [TensorSpec((*q.shape[:3], v.shape[3]), q.dtype)]

    def reference(self, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        band, (i, j) = self.scoring.band, (torch.arange(x.shape[1], device=q.device) for x in (q, k))
        ahead = j % max(band.tile, 1) // band.step - (i % max(band.tile, 1) // band.step)[:, None]
        seen = (i >= band.queries)[:, None] | (j >= band.keys) | ((-band.before < ahead) & (ahead < band.after))
        return [self.attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), seen, None).transpose(1, 2)]

    def lower(self, emit: Lowering, q: View, k: View, v: View, out: View) -> None:
        self.launch(emit, q, k, v, None, out)


@dataclass(frozen=True)
class RazorFusionAttention(Composed):
    inputs = ("q", "k", "v")

    attention: BandedAttention
    heads: int
    kv_heads: int
    queries: int  # of one sequence
    keys: int

    def compose(self, emit: Emitter, q: Value, k: Value, v: Value) -> list[Value]:
        queries = by_heads(emit, "q", q, "tokens", heads=self.heads)
        expect(q.shape[0] % self.queries == 0, "q", f"whole sequences of {self.queries} tokens", q.spec)
        batch = q.shape[0] // self.queries
        operands = [reshaped(emit, queries, batch, self.queries, *queries.shape[1:])]
        for name, x in (("k", k), ("v", v)):
            x = by_heads(emit, name, x, "tokens", heads=self.kv_heads)
            check.shape(name, x.spec, batch * self.keys, *x.shape[1:])
            operands.append(reshaped(emit, x, batch, self.keys, *x.shape[1:]))
        [out] = emit(self.attention, *operands)
        head = out.shape[2:] if q.spec.rank == 3 else (self.heads * out.shape[3],)
        return [reshaped(emit, out, q.shape[0], *head)]
