"""Rope: the rotary embedding of q and k, from tables with a row for each token or position."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from atb_py.errors import expect, naming
from atb_py.kernels.lowering import Lowering
from atb_py.ops.base import checks as check
from atb_py.ops.base.call import Call, Operator, unit_call
from atb_py.ops.base.heads import rotate
from atb_py.ops.base.op import Composed, Emitter, Op, Value, wide
from atb_py.ops.base.param import Binding, Param
from atb_py.ops.movement.gather import Gather
from atb_py.ops.movement.row_owners import RowOwners
from atb_py.tiling.attention.rope import RopeTiling
from atb_py.tiling.base.spec import Shape, TensorSpec
from atb_py.tiling.base.view import View


class RopeParam(Param):
    """q [T, H*D] or [B, S, H, D], k likewise, cos and sin [T, D], seqlen [B] -> q, k.

    With `cos_format=1` the tables have a row for each position, and each sequence of seqlen starts again at row 0.

    >>> q, rope = tensor([[1.0, 2.0, 3.0, 4.0]]), atb.Operation(atb.RopeParam(rotary_coeff=2))
    >>> rope.forward([q, q, zeros(1, 4), ones(1, 4), tensor([1])])[0]  # a quarter turn
    tensor([[-3., -4.,  1.,  2.]])
    """

    rotary_coeff: int = 4
    cos_format: int = 0

    def _bind(self) -> Binding:
        expect(self.cos_format in (0, 1), "cos_format", "0 or 1", self.cos_format)
        expect(self.rotary_coeff > 0, "rotary_coeff", "2, 4 or the head size", self.rotary_coeff)
        return Binding((RopeByPosition if self.cos_format else Rope)(self.rotary_coeff), Rope.inputs)


@dataclass(frozen=True)
class Rope(Op):
    inputs = ("q", "k", "cos", "sin", "seqlen")
    optional = ("k", "seqlen")  # ATB takes the lengths, though the tables make them needless
    kernel = RopeTiling
    only_enqueues = True

    rotary_coeff: int | None  # the chunks that a head is cut into; None for one to each value
    with_k: bool = True

    @property
    def output_count(self) -> int:
        return 1 + self.with_k

    def chunk(self, width: int) -> int:
        return width // self.rotary_coeff if self.rotary_coeff else 1

    def infer(
        self, q: TensorSpec, k: TensorSpec | None, cos: TensorSpec, sin: TensorSpec, seqlen: TensorSpec | None
    ) -> list[TensorSpec]:
        check.floats(q=q, k=k, cos=cos, sin=sin)
        check.indices(seqlen=seqlen)
        expect(k or not self.with_k, "k", "a tensor", None)
        expect(2 <= q.rank <= 4, "q", "shape [T, H*D], [T, H, D] or [B, S, H, D]", q)
        check.min_rank("cos", cos, 2)
        check.shape("sin", sin, *cos.shape)
        tokens, width = _token_axes(q.shape), cos.shape[-1]
        expect(width > 0 and width % 2 == 0, "cos", "an even width", cos)
        coeff = 2 if self.rotary_coeff is None else self.rotary_coeff
        expect(
            coeff > 0 and coeff % 2 == 0 and width % coeff == 0,
            "rotary_coeff",
            f"an even divisor of {width}",
            coeff,
        )

        rows = cos.shape[:-2] if cos.rank == q.rank > 2 and cos.shape[-2] == 1 else cos.shape[:-1]
        fits = rows in (tokens, (math.prod(tokens),), tokens[-1:], (1, tokens[-1]))
        expect(fits, "cos", f"a row for each token or position of {q}", cos)
        if q.rank == 2:
            check.shape("k", k, *tokens, "heads * width")
            for name, x in (("q", q), ("k", k)):
                expect(not x or x.shape[1] % width == 0, name, f"whole heads of {width}, the tables' width", x)
        else:
            check.shape("k", k, *tokens, "heads", q.shape[-1])
            expect(width <= q.shape[-1], "cos", f"a width of at most {q.shape[-1]}", cos)
        return [q, k] if k else [q]

    def reference(self, q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, _seqlen: object) -> list[Tensor]:
        width = cos.shape[-1]
        cos, sin = cos.reshape(-1, 1, width), sin.reshape(-1, 1, width)
        rows = torch.arange(math.prod(_token_axes(q.shape)), device=q.device) % max(len(cos), 1)
        return [
            rotate(wide(x).reshape(by_heads(x.shape, width)), cos[rows], sin[rows], self.chunk(width)).reshape(x.shape)
            for x in (q, k)
            if x is not None
        ]

    def lower(
        self, emit: Lowering, q: View, k: View | None, cos: View, sin: View, _seqlen: object, *outputs: View
    ) -> None:
        width = cos.shape[-1]

        def heads(x: View) -> View:
            return emit.rows(x, *by_heads(x.shape, width))

        emit.launch(
            RopeTiling(
                q=heads(q),
                k=k and heads(k),
                cos=table_rows(emit, cos),
                sin=table_rows(emit, sin),
                q_out=heads(outputs[0]),
                k_out=k and heads(outputs[1]),
                rotary_chunk=self.chunk(width),
            )
        )


@dataclass(frozen=True)
class RopeByPosition(Composed):
    inputs = Rope.inputs

    rotary_coeff: int

    @property
    def name(self) -> str:
        return "Rope"

    @property
    def output_count(self) -> int:
        return 2

    def compose(self, emit: Emitter, q: Value, k: Value, cos: Value, sin: Value, seqlen: Value) -> list[Value]:
        check.shape("cos", cos.spec, "positions", "width")
        check.shape("sin", sin.spec, *cos.shape)
        with naming("seqlen"):
            _, positions = emit(RowOwners(math.prod(_token_axes(q.shape)), longest=cos.shape[0]), seqlen)
        return emit(Rope(self.rotary_coeff), q, k, *(emit(Gather(), table, positions)[0] for table in (cos, sin)))


def _token_axes(shape: Sequence[int]) -> Shape:
    return tuple(shape[: 2 if len(shape) == 4 else 1])


def by_heads(shape: Sequence[int], table_width: int) -> Shape:
    """Any of Rope's shapes as [tokens, heads, width]."""
    heads = (shape[1] // table_width, table_width) if len(shape) == 2 else shape[-2:]
    return (math.prod(_token_axes(shape)), *heads)


def table_rows(emit: Lowering, table: View) -> View:
    return emit.rows(table, math.prod(table.shape[:-1]), table.shape[-1])


@unit_call(
    Operator("rope_q", returns="Tensor", fixed={"k": None}),
    Operator("rope", "Tensor q, Tensor k, Tensor cos, Tensor sin, bool interleave=False", "(Tensor, Tensor)"),
)
def rope(
    q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, *, interleave: bool = False, out: Any = None
) -> Call[Any]:
    """Rotates q and k, [T, H*D], [T, H, D] or [B, S, H, D], by tables with a row for each token or position.

    Tables narrower than the head rotate its first values. Gives q and k, or q alone if k is None.

    >>> atb.rope(tensor([[[1.0, 2.0, 3.0, 4.0]]]), None, cos=zeros(1, 4), sin=ones(1, 4))  # a quarter turn
    tensor([[[-3., -4.,  1.,  2.]]])
    """
    return Call(Rope, q, k, cos, sin, out=out, rotary_coeff=None if interleave else 2, with_k=k is not None)
