"""BlockCopy: copies blocks within a paged cache, as when a sequence forks."""

from dataclasses import dataclass
from typing import Any

import torch

from atb_py.kernels.lowering import Lowering
from atb_py.ops.base import checks as check
from atb_py.ops.base.op import Op
from atb_py.ops.base.param import Binding, Param
from atb_py.tiling.attention.block_copy import BlockCopyTiling
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.view import View


class BlockCopyParam(Param):
    """key_cache and value_cache [blocks, block size, G, D], src [S], dst [N], cum_sum [S] -> the caches, written.

    Block src[i] goes to each block of dst[cum_sum[i - 1] : cum_sum[i]], the first range starting at 0.
    No block may be written twice, or be both read and written.

    >>> keys, values = tensor([1.0, 2.0, 3.0]).view(3, 1, 1, 1), zeros(3, 1, 1, 1)
    >>> copy = atb.Operation(atb.BlockCopyParam())
    >>> copy.forward([keys, values, tensor([0]), tensor([2]), tensor([1])])[0].flatten()
    tensor([1., 2., 1.])
    """

    def _bind(self) -> Binding:
        return Binding(BlockCopy(), BlockCopy.inputs)


@dataclass(frozen=True)
class BlockCopy(Op):
    inputs = ("key_cache", "value_cache", "src", "dst", "cum_sum")
    writes = ("key_cache", "value_cache")
    kernel = BlockCopyTiling

    @property
    def output_count(self) -> int:
        return 0

    def infer(
        self, key_cache: TensorSpec, value_cache: TensorSpec, src: TensorSpec, dst: TensorSpec, cum_sum: TensorSpec
    ) -> list[TensorSpec]:
        check.indices(src=src, dst=dst, cum_sum=cum_sum)
        check.shape("key_cache", key_cache, "blocks", "block size", "heads", "width")
        check.shape("value_cache", value_cache, *key_cache.shape[:3], "width")
        check.shape("src", src, "sources")
        check.shape("dst", dst, "destinations")
        check.shape("cum_sum", cum_sum, *src.shape)
        return []

    def reference(self, key_cache: Any, value_cache: Any, src: Any, dst: Any, cum_sum: Any) -> list[torch.Tensor]:
        ends = cum_sum.long()
        sources = src.long().repeat_interleave(ends.diff(prepend=ends.new_zeros(1)))
        for cache in (key_cache, value_cache):
            cache[dst.long()[: len(sources)]] = cache[sources]
        return []

    def lower(self, emit: Lowering, key_cache: View, value_cache: View, src: View, dst: View, cum_sum: View) -> None:
        emit.launch(BlockCopyTiling(key_cache=key_cache, value_cache=value_cache, src=src, dst=dst, cum_sum=cum_sum))
