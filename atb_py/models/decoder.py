"""Decoder: one step of a language model, over KV memory that the caller owns."""

import gc
import os
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import torch
from torch.distributed import ProcessGroup

from atb_py.errors import AtbError, expect
from atb_py.graphs.function_graph import FunctionGraph
from atb_py.graphs.passes import Options
from atb_py.kernels.devices import backend_for, find_device
from atb_py.kernels.packing import Wishes, bits_of
from atb_py.models.checkpoints.adapters import has_adapter
from atb_py.models.checkpoints.config import ModelConfig
from atb_py.models.checkpoints.constants import Dtypes, as_constants, default_dtype, stored_bytes
from atb_py.models.checkpoints.sharding import Shard
from atb_py.models.checkpoints.sources import Source, find_source
from atb_py.models.checkpoints.stored import Tensors
from atb_py.models.checkpoints.weights import EMBEDDING, HEAD, Progress, shard_weights, stored_tensors
from atb_py.models.families.lora import LoraBatch
from atb_py.models.families.network import Batch, KVMemory, Network
from atb_py.models.peers import join
from atb_py.ops.pad import pad
from atb_py.tiling.attention.attention import SCALE_BYTES

__all__ = ["VARYING", "Batch", "Decoder", "KVSpec"]

_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
_CACHED_BYTES = 64 << 20  # smaller models may stay in a cache, where unpacking would cost more than it saves
_COLLECTED_BYTES = 16 << 20  # fewer are not worth a collection of their own

# Declared, so that the first program serves every batch.
VARYING = {
    **{f"batch.{name}": {0: "tokens"} for name in ("token_ids", "positions", "slots")},
    "batch.query_start_loc": {0: "sequences + 1"},
    "batch.seq_lens": {0: "sequences"},
    "batch.block_table": {0: "sequences", 1: "table width"},
    "hidden": {0: "tokens"},
    "lora.weights": {0: "adapters"},
    "lora.rows": {0: "tokens"},
}


class KVSpec(NamedTuple):
    """What a step needs of the KV memory: for each layer, K and V as [blocks, block size, kv_heads, head_dim].

    In int8, `head_dim` includes the four bytes of a head's scale.
    """

    layers: int
    kv_heads: int
    head_dim: int
    dtype: torch.dtype

    @property
    def bytes_per_token(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_dim * self.dtype.itemsize


class Decoder:
    """Three graphs that share one copy of the weights, and can be called or nested in others:

    body(batch, kv) -> hidden [T, hidden size], and writes the new tokens' K and V
    head(hidden)    -> logits [rows, vocabulary], by way of the final norm
    step(batch, kv) -> the logits of each sequence's last token
    """

    _weight_bytes = 0  # about what the weights take once they are packed

    def __init__(
        self,
        config: Mapping[str, Any],
        weights: Mapping[str, torch.Tensor] | Tensors,
        *,
        device: str | torch.device = "cpu",
        dtype: str | torch.dtype | None = None,
        activation_dtype: str | torch.dtype | None = None,
        quantize: str | None = None,
        tensor_parallel: int | ProcessGroup = 1,
        precision: str = "exact",
        kv_cache_dtype: str | torch.dtype | None = None,
        _progress: Progress | None = None,
    ) -> None:
        """Takes a config and weights under transformers' names. The weights are copied when first planned for.

        `dtype` is that of the weights and the KV memory, by default the checkpoint's. Activations are fp32 on CPU
        by default, and `dtype` elsewhere. `tensor_parallel` splits the model over that many processes, or over a
        process group: each then holds its own heads' KV memory, is given the same tokens, and gets all the results.
        `precision` and `kv_cache_dtype` are as in `LLM`.
        """
        bits = bits_of(quantize)
        expect(precision in ("fast", "exact"), "precision", "'fast' or 'exact'", repr(precision))
        expect(isinstance(weights, Mapping), "weights", "a mapping of names to tensors", type(weights).__name__)
        self._config = model = ModelConfig.parse(config)
        self._ranks = join(model, tensor_parallel, backend_for(find_device(device)))
        self.device = find_device(device)  # joining may have given this rank its own accelerator
        self._shard = shard = Shard(model, self._ranks)
        tensors, chosen = stored_tensors(config, weights), _dtype("dtype", dtype)
        dtype = chosen or default_dtype(tensors)
        activations = _dtype("activation_dtype", activation_dtype) or backend_for(self.device).activation_dtype(dtype)
        self._dtype = dtype
        self.kv_spec = _kv_spec(shard, dtype, kv_cache_dtype, self.device)
        tensors = shard_weights(shard, tensors, _progress)
        for reason in (stored.widened for stored in tensors.values()):
            expect(not (quantize and reason), "quantize", f"None, or it would round twice: {reason}", repr(quantize))
        mixed = activations == torch.float32 and any(stored.is_quantized for stored in tensors.values())
        constants = as_constants(tensors, Dtypes(dtype, activations, keeps_own=mixed and not chosen))
        for name, constant in constants.items():  # few bits cost these most, and save little
            constant.least_bits = 8 * name.endswith((EMBEDDING, HEAD, "mlp.gate.weight"))
        network = Network(shard, constants, activations, self.device)
        fast = precision == "fast" and (dtype != torch.float32 or quantize is not None)
        size = sum(map(stored_bytes, set(constants.values())))
        self._weight_bytes = size // dtype.itemsize if quantize else size

        options = Options(weights=Wishes(bits=bits, fast=fast, compress=size > _CACHED_BYTES))
        self.body = body = FunctionGraph(network.body, options, VARYING)
        self.head = head = FunctionGraph(network.head, options, VARYING)
        self._final_norm = FunctionGraph(network.final_norm, options, VARYING)  # what embeddings are pooled from

        def step(batch: Batch, kv: KVMemory, lora: LoraBatch | None = None) -> Any:
            starts = batch.query_start_loc
            return head(pad(body(batch, kv, lora), starts[1:] - starts[:-1]))

        self.step = FunctionGraph(step, options, VARYING)

    def __del__(self) -> None:
        """Graphs are cyclic, and would keep the weights until Python happened to collect its oldest objects."""
        if self._weight_bytes > _COLLECTED_BYTES:
            vars(self).clear()
            gc.collect()

    @classmethod
    def load(cls, model: str | os.PathLike[str], *, revision: str | None = None, **options: Any) -> Self:
        """From a hub name, a folder of safetensors files or a GGUF file. Takes the constructor's options."""
        source = find_source(model, revision)
        if has_adapter(folder := source.path):
            raise AtbError(f"{folder}: has a LoRA adapter, which LLM applies and a Decoder cannot; merge it first")
        return cls._read(source, **options)

    @classmethod
    def _read(cls, source: Source, **options: Any) -> Self:
        config = source.config()
        ModelConfig.parse(config)  # an unsupported model is the cause to name, whatever its files look like
        return cls(config, source.tensors(), **options)


def _kv_spec(shard: Shard, dtype: torch.dtype, wanted: str | torch.dtype | None, device: torch.device) -> KVSpec:
    spec = KVSpec(shard.config.num_hidden_layers, shard.kv_heads, shard.config.head_size, dtype)
    if wanted is None:
        return spec
    expect(str(wanted).removeprefix("torch.") == "int8", "kv_cache_dtype", "'int8' or None", repr(wanted))
    expect(device.type == "cpu", "kv_cache_dtype", f"None on {device.type}, as only CPUs have its kernels", "'int8'")
    return spec._replace(head_dim=spec.head_dim + SCALE_BYTES, dtype=torch.int8)


def _dtype(argument: str, value: str | torch.dtype | None) -> torch.dtype | None:
    name = str(value).removeprefix("torch.")
    expect(value is None or name in _DTYPES, argument, f"one of {', '.join(_DTYPES)}", repr(value))
    return _DTYPES.get(name)
