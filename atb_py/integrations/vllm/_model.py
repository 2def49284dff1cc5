"""The decoder, behind the interface of a vLLM model."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import torch
from vllm.distributed import get_tp_group
from vllm.forward_context import get_forward_context

from atb_py.integrations.vllm import QUANTIZE
from atb_py.integrations.vllm._cache import Cache
from atb_py.models._decoder import Batch, Decoder
from atb_py.tiling._errors import AtbError
from atb_py.tiling._platform import ceil_div


class AtbForCausalLM(torch.nn.Module):
    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__()
        self._config = vllm_config
        self.caches = torch.nn.ModuleList()

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
        """The tensors are mappings of their files, so a rank reads only the pages of its own slice."""
        model = self._config.model_config
        self.decoder = Decoder(
            model.hf_config.to_dict(),
            dict(weights),
            dtype=model.dtype,
            quantize=self._config.additional_config.get(QUANTIZE),
            tensor_parallel=get_tp_group().cpu_group,
        )
        spec, layers = self.decoder.kv_spec, self._config.compilation_config.static_forward_context
        for i in range(2 * spec.layers):
            layers[f"caches.{i}"] = Cache(spec)
            self.caches.append(layers[f"caches.{i}"])

    @cached_property
    def _kv(self) -> list[Any]:
        """vLLM binds the memory once, before the first step."""
        memory = [cache.kv_cache for cache in self.caches]
        return list(zip(memory[::2], memory[1::2], strict=True))

    def forward(self, input_ids: torch.Tensor, positions: torch.Tensor, **_: Any) -> Any:
        step = get_forward_context().attn_metadata["caches.0"]
        # vLLM's table is as wide as the longest context. Tiling follows the width, so cut it, to a power of two.
        blocks = ceil_div(step.max_seq_len, self._config.cache_config.block_size)
        table = step.block_table_tensor[:, : 1 << (blocks - 1).bit_length()].contiguous()
        batch = Batch(input_ids, positions, step.query_start_loc, step.seq_lens, table, step.slot_mapping)
        return self.decoder.body(batch, self._kv)

    def compute_logits(self, hidden_states: torch.Tensor) -> Any:
        return self.decoder.head(hidden_states)

    def embed_input_ids(self, input_ids: torch.Tensor) -> torch.Tensor:
        """vLLM looks for this method, but calls it only for multimodal models."""
        raise AtbError("the decoder takes token ids, and does not hand out their embeddings")
