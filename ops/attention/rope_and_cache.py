"""The QK-norm, the rope and the cache write as one op. Only the planner makes it."""

from dataclasses import dataclass
from typing import Any

from atb_py.kernels.lowering import Lowering
from atb_py.ops.attention.rope import table_rows
from atb_py.ops.base.op import Op
from atb_py.tiling.attention.rope import RopeTiling
from atb_py.tiling.base.spec import TensorSpec


@dataclass(frozen=True)
class RopeAndCache(Op):
    """q, k and v are [tokens, heads, width]. The output is q; k and v go to the caches."""

    inputs = ("q", "k", "v", "cos", "sin", "q_gamma", "k_gamma", "key_cache", "value_cache", "slots")
    optional = ("v", "q_gamma", "k_gamma", "value_cache")
    writes = ("key_cache", "value_cache")
    kernel = RopeTiling

    chunk: int
    eps: float

    def infer(self, q: TensorSpec, *_: object) -> list[TensorSpec]:
        return [q]

    def lower(self, emit: Lowering, *views: Any) -> None:
        q, k, v, cos, sin, q_gamma, k_gamma, key_cache, value_cache, slots, out = views
        emit.launch(
            RopeTiling(
                q=emit.rows(q),
                k=emit.rows(k),
                v=emit.rows(v),
                cos=table_rows(emit, cos),
                sin=table_rows(emit, sin),
                q_gamma=emit.rows(q_gamma, q.shape[2]),
                k_gamma=emit.rows(k_gamma, q.shape[2]),
                q_out=out,
                key_cache=key_cache,
                value_cache=value_cache,
                slots=slots,
                rotary_chunk=self.chunk,
                eps=self.eps,
            )
        )
