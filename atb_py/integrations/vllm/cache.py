"""Asks vLLM for KV memory and for each step's block tables. Attention itself is in the decoder's graph."""

from typing import Any

import torch
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.attention.backend import AttentionBackend, AttentionMetadataBuilder
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayout

from atb_py.models.decoder import KVSpec


class _MetadataBuilder(AttentionMetadataBuilder):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """vLLM declares it abstract."""
        super().__init__(*args, **kwargs)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Any:
        return common_attn_metadata


class _Backend(AttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_builder_cls() -> type:
        return _MetadataBuilder

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[Any, ...]:
        return (KVCacheLayout.LBHNC,)


class Cache(torch.nn.Module, AttentionLayerBase):
    """The keys and values of every layer, which vLLM takes for the heads of one layer.

    Each tensor costs every step some checks, and each layer costs vLLM some bookkeeping.
    """

    def __init__(self, spec: KVSpec) -> None:
        super().__init__()
        self._spec = spec

    def get_attn_backend(self) -> type:
        return _Backend

    def get_kv_cache_config(self, vllm_config: Any) -> Any:
        """All layers share one block table, so those with a window keep all their blocks too."""
        spec = AttentionSpec(
            block_size=vllm_config.cache_config.block_size,
            num_kv_heads=self._spec.layers * 2 * self._spec.kv_heads,
            head_size=self._spec.head_dim // 2,  # vLLM doubles it, to put K and V side by side in a row
            dtype=self._spec.dtype,
        )
        return FullAttentionManager.layer_config(spec)

    def bind_kv_cache(self, kv_cache: torch.Tensor) -> None:
        """From [blocks, heads, block size, width] to the decoder's [layer][K or V]."""
        self.kv_cache = kv_cache
        self.memory = kv_cache.unflatten(1, (self._spec.layers, 2, -1)).permute(1, 2, 0, 4, 3, 5)
