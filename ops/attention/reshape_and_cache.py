"""ReshapeAndCache: writes tokens' keys and values into a paged cache."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from atb_py.kernels.lowering import Lowering
from atb_py.ops.attention.scaled_heads import gains_scales, with_scales
from atb_py.ops.base import checks as check
from atb_py.ops.base.call import Call, Operator, Written, unit_call
from atb_py.ops.base.op import Op
from atb_py.tiling.attention.attention import SCALE_BYTES
from atb_py.tiling.attention.reshape_and_cache import ReshapeAndCacheTiling
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.view import View


@dataclass(frozen=True)
class ReshapeAndCache(Op):
    inputs = ("key", "value", "key_cache", "value_cache", "slots")
    optional = ("value", "value_cache")
    writes = ("key_cache", "value_cache")
    kernel = ReshapeAndCacheTiling

    may_scale: bool = False  # an int8 cache takes floats too, as scaled heads

    @property
    def output_count(self) -> int:
        return 0

    def infer(
        self,
        key: TensorSpec,
        value: TensorSpec | None,
        key_cache: TensorSpec,
        value_cache: TensorSpec | None,
        slots: TensorSpec,
    ) -> list[TensorSpec]:
        check.together(value=value, value_cache=value_cache)
        check.indices(slots=slots)
        check.shape("key", key, "tokens", "heads", "width")
        check.shape("slots", slots, key.shape[0])
        self._check_cache("key_cache", key_cache, key, "blocks", "block size")
        if value:
            check.shape("value", value, *key.shape[:2], "width")
            self._check_cache("value_cache", value_cache, value, *key_cache.shape[:2])
        return []

    def _check_cache(self, name: str, cache: TensorSpec | None, rows: TensorSpec, *leading: int | str) -> None:
        scaled = self.may_scale and gains_scales(cache, rows)
        check.shape(name, cache, *leading, rows.shape[1], rows.shape[2] + SCALE_BYTES * scaled)
        if not scaled:
            check.holds(name, cache, rows)

    def reference(self, key: Any, value: Any, key_cache: Any, value_cache: Any, slots: Any) -> list[Tensor]:
        kept = slots.long() >= 0
        slots, size = slots.long()[kept], key_cache.shape[1]
        for rows, cache in ((key, key_cache), (value, value_cache)):
            if rows is not None:
                scaled = cache.shape[3] != rows.shape[2]
                cache[slots // size, slots % size] = with_scales(rows[kept]) if scaled else rows[kept].to(cache.dtype)
        return []

    def lower(
        self,
        emit: Lowering,
        key: View,
        value: View | None,
        key_cache: View,
        value_cache: View | None,
        slots: View,
    ) -> None:
        emit.launch(
            ReshapeAndCacheTiling(
                key=emit.rows(key),
                value=emit.rows(value),
                key_cache=key_cache,
                value_cache=value_cache,
                slots=slots,
            )
        )


@unit_call(
    Operator("cache_keys", returns="()", fixed={"value": None, "value_cache": None}),
    Operator(
        "reshape_and_cache",
        "Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache, Tensor slots",
        "()",
    ),
)
def reshape_and_cache(
    key: Tensor, value: Tensor | None, key_cache: Written, value_cache: Written | None, slots: Tensor
) -> Call[tuple[Tensor, ...]]:
    """Writes key and value [T, G, D] into caches [blocks, block size, G, D], and gives those. Slot -1 is skipped.

    Floats go into an int8 cache of D + 4 columns: each head is rounded to bytes, and followed by its fp32 scale.
    With None for value and value_cache, as for a latent, it gives `(key_cache,)`.

    >>> new = ones(1, 1, 1)
    >>> keys, values = atb.reshape_and_cache(new, new, zeros(2, 2, 1, 1), zeros(2, 2, 1, 1), tensor([2]))
    >>> keys.flatten()
    tensor([0., 0., 1., 0.])
    """
    return Call(ReshapeAndCache, key, value, key_cache, value_cache, slots, may_scale=True)
