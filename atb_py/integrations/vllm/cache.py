"""Asks vLLM for KV memory and for each step's block tables. Attention itself is in the decoder's graph."""

from collections.abc import Sequence
from typing import Any

import torch
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.attention.backend import AttentionBackend, AttentionMetadataBuilder
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayout

from atb_py.integrations import vllm as plug_in
from atb_py.models.families.step import LayerSpec
from atb_py.models.generation.layout import Layout
from atb_py.tiling.base.platform import ceil_div

_ASCEND_BLOCK_SIZE = 128  # which torch_npu recommends


class _MetadataBuilder(AttentionMetadataBuilder):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """vLLM declares it abstract."""
        super().__init__(*args, **kwargs)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Any:
        return common_attn_metadata


class _Backend(AttentionBackend):
    supports_unified_kv_cache = True  # so vllm-ascend asks for the shapes below, and does not split K from V

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_builder_cls() -> type:
        return _MetadataBuilder

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        return _ASCEND_BLOCK_SIZE if plug_in.accelerator() == "npu" else default_block_size

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[Any, ...]:
        return (KVCacheLayout.LBHNC,)

    @classmethod
    def get_runtime_shapes_and_dtypes(cls, spec: Any, num_blocks: int, **_: Any) -> tuple[Any, Any]:
        return ((num_blocks, 1, spec.block_size, 2 * spec.head_size),), (spec.dtype,)


class Cache(torch.nn.Module, AttentionLayerBase):
    """All that the layers keep of a token, which vLLM takes for one wide head of one layer.

    Each tensor costs every step some checks, and each layer costs vLLM some bookkeeping. With one head, a page is the
    same in any of vLLM's layouts, and its interior is ours to arrange. Huawei's attention wants each layer's blocks
    together, so on Ascend the whole buffer is.
    """

    binds_materialized_kv_cache = True  # or vllm-ascend would only set `kv_cache`

    def __init__(self, specs: Sequence[LayerSpec]) -> None:
        super().__init__()
        # No window is shorter than that context. With one kind of layer, vLLM never copies or clears a block.
        self.layout, self._dtype = Layout(specs, context=0, by_layers=plug_in.accelerator() == "npu"), specs[0].dtype
        self._width = sum(spec.bytes_per_token for spec in specs) // self._dtype.itemsize

    def get_attn_backend(self) -> type:
        return _Backend

    def get_kv_cache_config(self, vllm_config: Any) -> Any:
        """All layers share one block table, so those with a window keep all their blocks too."""
        spec = AttentionSpec(
            block_size=vllm_config.cache_config.block_size,
            num_kv_heads=1,
            head_size=ceil_div(self._width, 2),  # vLLM doubles it, to put K and V side by side in a row
            dtype=self._dtype,
        )
        return FullAttentionManager.layer_config(spec)

    def bind_kv_cache(self, kv_cache: torch.Tensor | tuple[torch.Tensor]) -> None:
        """Takes [blocks, 1, block size, width], which vllm-ascend gives in a tuple."""
        self.kv_cache = kv_cache
        pages = kv_cache[0] if isinstance(kv_cache, tuple) else kv_cache
        self.memory = self.layout.carve_pages(pages.view(len(pages), -1), pages.shape[2])
