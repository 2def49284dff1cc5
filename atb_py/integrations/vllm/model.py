"""The decoder, behind the interface of a vLLM model."""

from collections.abc import Iterable
from typing import Any, ClassVar

import torch
from vllm.distributed import get_tp_group
from vllm.forward_context import get_forward_context
from vllm.model_executor.models.config import VerifyAndUpdateConfig

from atb_py.errors import AtbError
from atb_py.integrations.vllm import GGUF, PRECISION, QUANTIZE
from atb_py.integrations.vllm.cache import Cache
from atb_py.models.checkpoints.config import read_config
from atb_py.models.checkpoints.sources import find_source
from atb_py.models.decoder import Batch, Decoder
from atb_py.models.families.lora import LoraBatch
from atb_py.tiling.base.platform import ceil_div, power_of_two

_LAYER = "layers.0.cache"


class ConfigCheck(VerifyAndUpdateConfig):
    @staticmethod
    def verify_and_update_config(vllm_config: Any) -> None:
        """Runs before any worker starts, and before vLLM checks the split without naming a size that would do."""
        config = read_config(vllm_config.model_config.hf_config.to_dict())
        config.check_split(vllm_config.parallel_config.tensor_parallel_size)
        if getattr(vllm_config.model_config.hf_config, "quantization_config", None):
            vllm_config.model_config.quantization = None  # the decoder reads such weights, and vLLM need not know


class AtbForCausalLM(torch.nn.Module):
    """For embeddings, vLLM derives a class from it that adds a pooler."""

    # By these three vLLM knows that a model takes adapters.
    supports_lora = True
    packed_modules_mapping: ClassVar[dict[str, list[str]]] = {}
    embedding_modules: ClassVar[dict[str, str]] = {}

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__()
        self._config, self._pools = vllm_config, vllm_config.model_config.runner_type == "pooling"
        self.lora: LoraBatch | None = None  # of the coming step

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
        """The tensors are mappings of their files, so a rank reads only the pages of its own slice."""
        model = self._config.model_config
        source = find_source(gguf) if (gguf := self._config.additional_config.get(GGUF)) else None
        config = source.config() if source else model.hf_config.to_dict()
        if self._pools:  # its head is never read, and may be missing
            config["tie_word_embeddings"] = True
        self.decoder = Decoder(
            config,
            source.tensors() if source else _by_name(weights),
            dtype=model.dtype,
            quantize=self._config.additional_config.get(QUANTIZE),
            precision=self._config.additional_config.get(PRECISION, "fast"),
            tensor_parallel=get_tp_group().cpu_group,
        )
        self.cache = self._config.compilation_config.static_forward_context[_LAYER] = Cache(self.decoder.kv_spec)

    def forward(self, input_ids: torch.Tensor, positions: torch.Tensor, **_: Any) -> Any:
        step = get_forward_context().attn_metadata[_LAYER]
        # vLLM's table is as wide as the longest context. Tiling follows the width, so cut it, to a power of two.
        blocks = ceil_div(step.max_seq_len, self._config.cache_config.block_size)
        table = step.block_table_tensor[:, : power_of_two(blocks)].contiguous()
        batch = Batch(input_ids, positions, step.query_start_loc, step.seq_lens, table, step.slot_mapping)
        hidden = self.decoder.body(batch, self.cache.memory, *[self.lora] if self.lora else [])
        return self.decoder._final_norm(hidden) if self._pools else hidden

    def compute_logits(self, hidden_states: torch.Tensor) -> Any:
        return self.decoder.head(hidden_states)

    def embed_input_ids(self, input_ids: torch.Tensor) -> torch.Tensor:
        """vLLM looks for this method, but calls it only for multimodal models."""
        raise AtbError("the decoder takes token ids, and does not hand out their embeddings")


def _by_name(weights: Iterable[tuple[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    tensors = dict[str, torch.Tensor]()
    for name, tensor in weights:
        if tensors.setdefault(name, tensor) is not tensor:
            raise AtbError(f"{name} is in two of the checkpoint's files, and vLLM does not say which came from where")
    return tensors
