"""GatedDeltaRule: linear attention whose state, a matrix for each head, decays and is corrected at each token."""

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
from atb_py.tiling.recurrent.gated_delta_rule import GatedDeltaRuleTiling


@dataclass(frozen=True)
class GatedDeltaRule(Op):
    inputs = ("q", "k", "v", "a", "b", "a_log", "dt_bias", "state", *SEQUENCE_INPUTS)
    writes = ("state",)
    kernel = GatedDeltaRuleTiling

    scale: float | None = None
    max_beta: float = 1.0
    eps: float = 1e-6

    def infer(self, *specs: Any) -> list[TensorSpec]:
        q, k, v, a, b, a_log, dt_bias, state, query_start_loc, seq_lens, state_ids = specs
        check.floats(q=q, k=k, v=v, a=a, b=b, a_log=a_log, dt_bias=dt_bias)
        check.epsilon("eps", self.eps)
        expect(0 <= self.max_beta <= 2, "max_beta", "a value from 0 to 2, as the state may else grow", self.max_beta)
        check.shape("q", q, "tokens", "key heads", "key width")
        check.shape("k", k, *q.shape)
        tokens, key_heads, depth = q.shape
        check.shape("v", v, tokens, "heads", "width")
        heads, width = v.shape[1:]
        expect(key_heads and heads % key_heads == 0, "v", f"a multiple of q's {key_heads} heads", v)
        check.shape("a", a, tokens, heads)
        check.shape("b", b, tokens, heads)
        check.shape("a_log", a_log, heads)
        check.shape("dt_bias", dt_bias, heads)
        check_sequences(state, query_start_loc, seq_lens, state_ids, heads, depth, width)
        return [v]

    def _scale(self, depth: int) -> float:
        return float(max(int(depth), 1) ** -0.5) if self.scale is None else self.scale

    def reference(self, *tensors: Tensor) -> list[Tensor]:
        q, k, v, a, b, a_log, dt_bias = map(wide, tensors[:7])
        q, k = (x * (x.square().sum(2, keepdim=True) + self.eps).rsqrt() for x in (q, k))
        q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], 1)[..., None] for x in (q * self._scale(q.shape[2]), k))
        decay = torch.exp(-a_log.exp() * torch.nn.functional.softplus(a + dt_bias))
        beta = self.max_beta * b.sigmoid()
        out = torch.zeros_like(v)
        for tokens, state in sequences(*tensors[7:]):
            for t in tokens:
                state *= decay[t, :, None, None]
                delta = beta[t, :, None] * (v[t] - (k[t] * state).sum(1))
                state += k[t] * delta[:, None]
                out[t] = (q[t] * state).sum(1)
        return [out]

    def lower(self, emit: Lowering, *views: Any) -> None:
        q, k, v, a, b, a_log, dt_bias, state, query_start_loc, seq_lens, state_ids, out = views
        emit.launch(
            GatedDeltaRuleTiling(
                q=emit.rows(q),
                k=emit.rows(k),
                v=emit.rows(v),
                a=a,
                b=b,
                a_log=a_log,
                dt_bias=dt_bias,
                state=state,
                query_start_loc=query_start_loc,
                seq_lens=seq_lens,
                state_ids=state_ids,
                out=out,
                scale=self._scale(q.shape[2]),
                max_beta=self.max_beta,
                eps=self.eps,
            )
        )


@unit_call()
def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    state: Written,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    state_ids: Tensor,
    *,
    scale: float | None = None,
    max_beta: float = 1.0,
    eps: float = 1e-6,
) -> Call[tuple[Tensor, Tensor]]:
    """Gated DeltaNet's linear attention of q and k [T, G, K] and v [T, H, V]. Gives [T, H, V], and the state.

    q and k are divided by sqrt(their sum of squares + eps), and q is then scaled, by default by K ** -0.5. With a and b
    [T, H], and a_log and dt_bias [H], each token does this to a head's S in the fp32 state [rows, H, K, V]:
    S *= exp(-exp(a_log) * softplus(a + dt_bias)); S += outer(k, max_beta * sigmoid(b) * (v - k @ S)); out = q @ S.
    The sequences and their rows are given as to `causal_conv`.

    >>> qk, v, ab, heads, state = ones(3, 1, 8), ones(3, 2, 4), ones(3, 2), zeros(2), zeros(1, 2, 8, 4)
    >>> sequences = tensor([0, 3]), tensor([3]), tensor([0])
    >>> y, state = atb.gated_delta_rule(qk, qk, v, ab, ab, heads, heads, state, *sequences)
    >>> y.shape
    torch.Size([3, 2, 4])
    """
    tensors = (q, k, v, a, b, a_log, dt_bias, state, query_start_loc, seq_lens, state_ids)
    return Call(GatedDeltaRule, *tensors, scale=scale, max_beta=max_beta, eps=eps)
