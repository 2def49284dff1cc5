"""Unpad: joins right-padded token ids."""

from dataclasses import dataclass

import torch
from torch import Tensor

from atb_py.errors import expect
from atb_py.kernels.lowering import Lowering
from atb_py.ops.base import checks as check
from atb_py.ops.base.call import Call, Outputs, unit_call
from atb_py.ops.base.op import Op
from atb_py.ops.base.param import Binding, Param
from atb_py.tiling.base.spec import DType, TensorSpec
from atb_py.tiling.base.view import View
from atb_py.tiling.movement.unpad import UnpadTiling


class UnpadParam(Param):
    """input_ids [B, L], cum_offsets_now [B, 1], token_num [1, 1], seq_len [B, 1] -> ids, cum_offsets, offsets.

    >>> inputs = [tensor([[7, 0], [4, 5]]), tensor([[1], [1]]), tensor([[3]]), tensor([[1], [2]])]
    >>> atb.Operation(atb.UnpadParam()).forward(inputs)[0]
    tensor([[7, 4, 5, 0]])
    """

    def _bind(self) -> Binding:
        return Binding(Unpad(), Unpad.inputs)


@dataclass(frozen=True)
class Unpad(Op):
    inputs = ("input_ids", "cum_offsets_now", "token_num", "seq_len")
    kernel = UnpadTiling

    @property
    def output_count(self) -> int:
        return 3

    def infer(
        self, ids: TensorSpec, cum_offsets: TensorSpec, token_num: TensorSpec, seq_len: TensorSpec
    ) -> list[TensorSpec]:
        check.indices(input_ids=ids)
        check.shape("input_ids", ids, "batch", "length")
        expect(ids.numel < 2**31, "input_ids", "fewer than 2^31 values, as the offsets are int32", ids)
        batch = check.column("seq_len", seq_len, ids.shape[0])
        check.column("cum_offsets_now", cum_offsets, batch)
        check.column("token_num", token_num, 1)
        flat = (1, ids.numel)
        return [
            TensorSpec(flat, ids.dtype),
            TensorSpec((batch, 1), DType.INT32),
            TensorSpec(flat, DType.INT32),
        ]

    def reference(self, ids: Tensor, _offsets: object, _tokens: object, seq_len: Tensor) -> list[Tensor]:
        lengths = seq_len.reshape(-1, 1).long()
        padding = ids.shape[1] - lengths
        before = padding.cumsum(0) - padding
        valid = torch.arange(ids.shape[1], device=ids.device) < lengths

        def join(values: Tensor) -> Tensor:
            return torch.cat([values[valid], torch.zeros_like(values[~valid])])[None]

        return [join(ids.long()), before, join(before.expand_as(ids))]

    def lower(self, emit: Lowering, ids: View, *vectors: View) -> None:
        cum_offsets, token_num, seq_len, joined, before, offsets = (emit.reshape(v, v.numel) for v in vectors)
        emit.launch(
            UnpadTiling(
                input_ids=emit.rows(ids),
                cum_offsets=cum_offsets,
                token_num=token_num,
                seq_len=seq_len,
                joined=joined,
                offsets_before=before,
                padding_offset=offsets,
            )
        )


@unit_call()
def unpad(
    input_ids: Tensor, cum_offsets_now: Tensor, token_num: Tensor, seq_len: Tensor, *, out: Outputs = None
) -> Call[tuple[Tensor, Tensor, Tensor]]:
    """Joins right-padded ids [B, L].

    Gives the ids [1, B*L], the padding before each sequence [B, 1], and the padding before each token [1, B*L].

    >>> ids, padding_so_far = tensor([[7, 0], [4, 5]]), tensor([[1], [1]])
    >>> atb.unpad(ids, padding_so_far, token_num=tensor([[3]]), seq_len=tensor([1, 2]))[0]
    tensor([[7, 4, 5, 0]])
    """
    return Call(Unpad, input_ids, cum_offsets_now, token_num, seq_len, out=out)
