"""ReshapeAndCache: writes tokens' keys and values into a paged cache."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from atb_py.kernels.lowering import Lowering
from atb_py.ops.base import checks as check
from atb_py.ops.base.call import Call, Written, unit_call
from atb_py.ops.base.op import Op
from atb_py.tiling.attention.reshape_and_cache import ReshapeAndCacheTiling
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.view import View


@dataclass(frozen=True)
class ReshapeAndCache(Op):
    inputs = ("key", "value", "key_cache", "value_cache", "slots")
    optional = ("value", "value_cache")
    writes = ("key_cache", "value_cache")
    kernel = ReshapeAndCacheTiling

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
        check.shape("key_cache", key_cache, "blocks", "block size", *key.shape[1:])
        check.holds("key_cache", key_cache, key)
        if value:
            check.shape("value", value, *key.shape[:2], "width")
            check.shape("value_cache", value_cache, *key_cache.shape[:3], value.shape[2])
            check.holds("value_cache", value_cache, value)
        return []

    def reference(self, key: Any, value: Any, key_cache: Any, value_cache: Any, slots: Any) -> list[Tensor]:
        kept = slots.long() >= 0
        slots, size = slots.long()[kept], key_cache.shape[1]
        for rows, cache in ((key, key_cache), (value, value_cache)):
            if rows is not None:
                cache[slots // size, slots % size] = rows[kept].to(cache.dtype)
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


@unit_call()
def reshape_and_cache(
    key: Tensor, value: Tensor, key_cache: Written, value_cache: Written, slots: Tensor
) -> Call[tuple[Tensor, Tensor]]:
    """Writes key and value [T, G, D] into caches [blocks, block size, G, D], and gives those. Slot -1 is skipped."""
    return Call(ReshapeAndCache, key, value, key_cache, value_cache, slots)
