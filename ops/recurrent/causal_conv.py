"""CausalConv: a short convolution along the tokens, for each channel on its own, that continues from step to step."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from atb_py.errors import expect
from atb_py.kernels.lowering import Lowering
from atb_py.ops.base import checks as check
from atb_py.ops.base.call import Call, Written, unit_call
from atb_py.ops.base.op import Op, wide
from atb_py.ops.recurrent.sequences import SEQUENCE_INPUTS, check_sequences, sequences
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.recurrent.causal_conv import CausalConvTiling


@dataclass(frozen=True)
class CausalConv(Op):
    inputs = ("x", "weight", "bias", "state", *SEQUENCE_INPUTS)
    optional = ("bias",)
    writes = ("state",)
    kernel = CausalConvTiling

    silu: bool = False

    def infer(self, *specs: Any) -> list[TensorSpec]:
        x, weight, bias, state, query_start_loc, seq_lens, state_ids = specs
        check.floats(x=x, weight=weight, bias=bias)
        check.shape("x", x, "tokens", "channels")
        channels = x.shape[1]
        check.shape("weight", weight, "taps", channels)
        expect(weight.shape[0] >= 1, "weight", "at least one tap", weight)
        check.shape("bias", bias, channels)
        check_sequences(state, query_start_loc, seq_lens, state_ids, weight.shape[0] - 1, channels)
        return [x]

    def reference(self, x: Tensor, weight: Tensor, bias: Tensor | None, *layout: Tensor) -> list[Tensor]:
        out = torch.zeros_like(x := wide(x))
        for tokens, earlier in sequences(*layout):
            inputs = torch.cat([earlier, x[tokens]])
            y = (inputs.unfold(0, len(weight), 1) * weight.T).sum(2) + (0 if bias is None else bias)
            out[tokens] = y * y.sigmoid() if self.silu else y
            earlier.copy_(inputs[len(tokens) :])
        return [out]

    def lower(self, emit: Lowering, *views: Any) -> None:
        x, weight, bias, state, query_start_loc, seq_lens, state_ids, out = views
        emit.launch(
            CausalConvTiling(
                x=emit.rows(x),
                weight=emit.rows(weight),
                bias=emit.rows(bias),
                state=state,
                query_start_loc=query_start_loc,
                seq_lens=seq_lens,
                state_ids=state_ids,
                out=out,
                silu=self.silu,
            )
        )


@unit_call()
def causal_conv(
    x: Tensor,
    weight: Tensor,
    state: Written,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    state_ids: Tensor,
    *,
    bias: Tensor | None = None,
    silu: bool = False,
) -> Call[tuple[Tensor, Tensor]]:
    """Sums each token of x [T, C] and the K - 1 before it under weight [K, C], oldest first. Gives that and the state.

    query_start_loc [B + 1] says where each sequence's new tokens begin, and seq_lens [B] counts them too. state_ids [B]
    names its row of the fp32 state [rows, K - 1, C], which keeps its last inputs. A sequence with only new tokens
    starts from zeros, whatever its row holds. Row -1 is padding, which gives zeros.

    >>> x, weight, state = tensor([[1.0], [2.0], [3.0]]), tensor([[10.0], [1.0]]), zeros(1, 1, 1)
    >>> y, state = atb.causal_conv(x, weight, state, tensor([0, 3]), tensor([3]), tensor([0]))
    >>> y.flatten(), state.flatten()
    (tensor([ 1., 12., 23.]), tensor([3.]))
    """
    return Call(CausalConv, x, weight, bias, state, query_start_loc, seq_lens, state_ids, silu=silu)
