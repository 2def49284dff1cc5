"""Pad: each sequence's last token, out of a ragged batch. Despite ATB's name, it pads nothing."""

from dataclasses import dataclass

import torch
from torch import Tensor

from atb_py.extend.op import Binding, Call, Lowering, Op, Param, View, checks, unit_call
from atb_py.extend.tiling import TensorSpec
from atb_py.tiling.pad import PadTiling


class PadParam(Param):
    """tmp_out [T, H], padding_offset [1, T], seq_len [B, 1], input_ids [B, L] -> [B, H]: each sequence's last row.

    >>> inputs = [tensor([[1.0], [2.0], [3.0]]), zeros(1, 3).int(), tensor([[2], [1]]), zeros(2, 2).long()]
    >>> atb.Operation(atb.PadParam()).forward(inputs)[0].tolist()
    [[2.0], [3.0]]
    """

    def _bind(self) -> Binding:
        return Binding(Pad(), ("tmp_out", "padding_offset", "seq_len", "input_ids"))


@dataclass(frozen=True)
class Pad(Op):
    inputs = ("tmp_out", "seq_len", "padding_offset", "input_ids")
    optional = ("padding_offset", "input_ids")  # ATB takes them for their shapes alone
    kernel = PadTiling
    only_enqueues = True

    def infer(
        self,
        x: TensorSpec,
        seq_len: TensorSpec,
        padding_offset: TensorSpec | None,
        input_ids: TensorSpec | None,
    ) -> list[TensorSpec]:
        checks.shape("tmp_out", x, "tokens", "hidden")
        batch = checks.column("seq_len", seq_len)
        checks.shape("padding_offset", padding_offset, 1, x.shape[0])
        checks.shape("input_ids", input_ids, batch, "length")
        return [TensorSpec((batch, x.shape[1]), x.dtype)]

    def reference(self, x: Tensor, seq_len: Tensor, *_: object) -> list[Tensor]:
        lengths = seq_len.flatten().long()
        after_zeros = torch.cat([x.new_zeros(1, x.shape[1]), x])
        return [after_zeros[lengths.cumsum(0) * (lengths > 0)]]

    def lower(self, emit: Lowering, x: View, seq_len: View, _offset: object, _ids: object, out: View) -> None:
        emit.launch(PadTiling(x=emit.rows(x), seq_len=emit.reshape(seq_len, out.shape[0]), out=out))


@unit_call()
def pad(tmp_out: Tensor, seq_len: Tensor, *, out: Tensor | None = None) -> Call[Tensor]:
    """Each sequence's last row of a ragged [T, H], given lengths [B] or [B, 1]. An empty sequence gives zeros.

    >>> atb.pad(tensor([[1.0], [2.0], [3.0], [4.0], [5.0]]), tensor([2, 0, 3])).tolist()
    [[2.0], [0.0], [5.0]]
    """
    return Call(Pad, tmp_out, seq_len, out=out)
