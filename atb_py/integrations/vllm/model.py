"""The decoder, behind the interface of a vLLM model."""

from collections.abc import Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.distributed import get_tp_group
from vllm.forward_context import get_forward_context
from vllm.utils.torch_utils import set_default_torch_dtype

from atb_py.errors import AtbError
from atb_py.integrations.vllm.cache import Cache
from atb_py.kernels.devices import backend_for
from atb_py.kernels.known_values import knowing
from atb_py.models.checkpoints.sources import find_source
from atb_py.models.decoder import Batch, Decoder
from atb_py.models.families.lora import LoraBatch
from atb_py.models.generation.buckets import Buckets
from atb_py.tiling.base.platform import ceil_div, power_of_two

_LAYER = "layers.0.cache"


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

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """The tensors are mappings of their files, so a rank reads only the pages of its own slice."""
        model, device = self._config.model_config, self._config.device_config.device
        source = find_source(model.atb.gguf) if model.atb.gguf else None
        config = source.config() if source else dict(model.atb.config)
        if self._pools:  # its head is never read, and may be missing
            config["tie_word_embeddings"] = True
        ranks = get_tp_group() if self._config.parallel_config.tensor_parallel_size > 1 else None
        with set_default_torch_dtype(torch.float32):  # vLLM has set the model's, which would round a rope's tables
            self.decoder = Decoder(
                config,
                source.tensors() if source else _by_name(weights),
                device=device,
                dtype=model.dtype,
                quantize=model.atb.quantize,
                precision=model.atb.precision,
                tensor_parallel=(ranks.cpu_group if device.type == "cpu" else ranks.device_group) if ranks else 1,
            )
            self.cache = self._config.compilation_config.static_forward_context[_LAYER] = Cache(
                self.decoder.layer_specs
            )
            backend = backend_for(self.decoder.device)
            self._buckets = Buckets(self.decoder.body, self.decoder.device) if backend.replays else None
            if backend.counts_free_memory:  # planning packs the weights, and vLLM now measures what they take
                hidden = self._rehearse(1)
                (self.decoder._final_norm if self._pools else self.decoder.head)(hidden)

    def forward(self, input_ids: Tensor, positions: Tensor, **_: Any) -> Any:
        metadata = get_forward_context().attn_metadata
        hidden = self._step(input_ids, positions, metadata[_LAYER]) if metadata else self._rehearse(len(input_ids))
        return self.decoder._final_norm(hidden) if self._pools else hidden

    def _step(self, input_ids: Tensor, positions: Tensor, step: Any) -> Any:
        # vLLM's table is as wide as the longest context. Tiling follows the width, so cut it, to a power of two.
        blocks = ceil_div(step.max_seq_len, self._config.cache_config.block_size)
        table = step.block_table_tensor[:, : power_of_two(blocks)].contiguous()
        batch = Batch(input_ids, positions, step.query_start_loc, step.seq_lens, table, step.slot_mapping)
        if not self._buckets:
            return self.decoder.body(batch, self.cache.memory, *[self.lora] if self.lora else [])
        # An accelerator's runner may pad the tokens and the sequences, each tensor to a length of its own.
        starts = step.query_start_loc_cpu[: step.num_reqs + 1].tolist()
        sequences, tokens = step.num_reqs, starts[-1]
        sizes = tokens, tokens, sequences + 1, sequences, sequences, tokens
        batch = Batch(*(column[:size] for column, size in zip(batch, sizes, strict=True)))
        # Where drafts may have been rejected, the host has only a bound of each length.
        bounds = None if self._config.speculative_config else step.seq_lens_cpu_upper_bound
        lengths = None if bounds is None else bounds[:sequences].tolist()
        if step.max_query_len == 1 and tokens == sequences:
            hidden = self._buckets.step(batch._asdict(), self.cache.memory, lengths)[0][:tokens]
        else:
            with knowing((batch.seq_lens, lengths), (batch.query_start_loc, starts)):
                hidden = self.decoder.body(batch, self.cache.memory)
        padding = hidden.new_zeros(len(input_ids) - tokens, hidden.shape[1])
        return torch.cat([hidden, padding])  # a copy, which the bucket's next step leaves alone

    def _rehearse(self, tokens: int) -> Any:
        """A step before there is any KV memory, by which vLLM learns what else a step needs. Nothing is attended to."""
        zeros = torch.zeros(tokens, dtype=torch.int32, device=self.decoder.device)
        starts = torch.arange(tokens + 1, dtype=torch.int32, device=self.decoder.device)
        kv = self.cache.layout.zeros(1, self.decoder.device)
        return self.decoder.body(Batch(zeros, zeros, starts, zeros, zeros[:, None], zeros - 1), kv)

    def compute_logits(self, hidden_states: Tensor) -> Any:
        return self.decoder.head(hidden_states)

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        """vLLM looks for this method, but calls it only for multimodal models."""
        raise AtbError("the decoder takes token ids, and does not hand out their embeddings")


def _by_name(weights: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    tensors = dict[str, Tensor]()
    for name, tensor in weights:
        if tensors.setdefault(name, tensor) is not tensor:
            raise AtbError(f"{name} is in two of the checkpoint's files, and vLLM does not say which came from where")
    return tensors
