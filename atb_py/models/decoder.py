"""Decoder: one step of a language model, over KV memory that the caller owns."""

import gc
import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch
from torch.distributed import ProcessGroup

from atb_py.errors import AtbError, expect, naming
from atb_py.graphs.function_graph import FunctionGraph
from atb_py.graphs.passes import Options
from atb_py.kernels.devices import backend_for, find_device
from atb_py.kernels.packing import Wishes, bits_of
from atb_py.models.checkpoints.adapters import has_adapter
from atb_py.models.checkpoints.config import read_config
from atb_py.models.checkpoints.constants import Dtypes, as_constants, default_dtype, stored_bytes
from atb_py.models.checkpoints.schemes.methods import stored_tensors
from atb_py.models.checkpoints.sources import Source, find_source
from atb_py.models.families.lora import LoraBatch
from atb_py.models.families.step import Batch, KVMemory, LayerSpec, Step
from atb_py.models.peers import join
from atb_py.models.stored import Progress, Tensors, counted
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
    "window_table": {0: "sequences", 1: "window table width"},
    "window_slots": {0: "tokens"},
    "state_ids": {0: "sequences"},
    "rope_lengths": {0: "tokens"},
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
    """A language model's step, as three graphs that share one copy of the weights, and can be nested in others.

    - `body(batch, kv)` gives the hidden states [T, hidden size], and writes the new tokens' K and V.
    - `head(hidden)` gives the logits [rows, vocabulary], by way of the final norm.
    - `step(batch, kv)` gives the logits of each sequence's last token, [B, vocabulary].

    `kv` holds what `layer_specs` lists. Where that includes states, `body` and `step` also need `state_ids`.

    >>> decoder = atb.Decoder.load("HuggingFaceTB/SmolLM2-135M-Instruct")  # needs a model
    >>> layers, heads, width, dtype = decoder.kv_spec
    >>> kv = [tuple(layer) for layer in zeros(layers, 2, 1, 16, heads, width, dtype=dtype)]  # one block of 16 tokens
    >>> places = tensor([0, 1])
    >>> batch = atb.Batch(tensor([504, 3575]), places, tensor([0, 2]), tensor([2]), tensor([[0]]), places)
    >>> decoder.step(batch, kv).shape
    torch.Size([1, 49152])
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
        _origin: str = "weights",
        _cuts_latents: bool = True,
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
        self._config = model = read_config(config)
        self._ranks = ranks = join(model, tensor_parallel, backend_for(find_device(device)))
        self.device = find_device(device)  # joining may have given this rank its own accelerator
        with naming(_origin):
            found = stored_tensors(config, weights)
            tensors = model.weights(found, ranks)
        chosen = _dtype("dtype", dtype)
        dtype = chosen or default_dtype(found)
        activations = _dtype("activation_dtype", activation_dtype) or backend_for(self.device).activation_dtype(dtype)
        self._dtype = dtype
        specs = _layer_specs(model.layer_specs(ranks), dtype, kv_cache_dtype, self.device)
        if _cuts_latents and activations == dtype:
            specs = tuple(_cut_latent(spec, self.device) for spec in specs)
        self.layer_specs = specs
        tensors = counted(tensors, _progress) if _progress else tensors
        for reason in (stored.widened for stored in tensors.values()):
            expect(not (quantize and reason), "quantize", f"None, or it would round twice: {reason}", repr(quantize))
        mixed = activations == torch.float32 and any(stored.is_quantized for stored in tensors.values())
        constants = as_constants(tensors, Dtypes(dtype, activations, keeps_own=mixed and not chosen))
        for name in filter(model.is_delicate, constants):
            constants[name].least_bits = 8
        network = model.network(constants, ranks, activations, self.device)
        fast = precision == "fast" and (dtype != torch.float32 or quantize is not None)
        size = sum(map(stored_bytes, set(constants.values())))
        self._weight_bytes = size // dtype.itemsize if quantize else size

        options = Options(weights=Wishes(bits=bits, fast=fast, compress=size > _CACHED_BYTES))
        self.head = head = FunctionGraph(network.head, options, VARYING)
        self._final_norm = FunctionGraph(network.final_norm, options, VARYING)  # what embeddings are pooled from

        def body(batch: Batch, kv: KVMemory, lora: LoraBatch | None = None, **extras: torch.Tensor) -> Any:
            return network.body(_checked_step(specs, batch, kv, lora, extras))

        self.body = traced_body = FunctionGraph(body, options, VARYING)

        def step(batch: Batch, kv: KVMemory, lora: LoraBatch | None = None, **extras: torch.Tensor) -> Any:
            starts = batch.query_start_loc
            return head(pad(traced_body(batch, kv, lora, **extras), starts[1:] - starts[:-1]))

        self.step = FunctionGraph(step, options, VARYING)

    @cached_property
    def kv_spec(self) -> KVSpec:
        """For a model whose layers all keep K and V of one shape, as most do."""
        kinds = {spec._replace(window=None) for spec in self.layer_specs}
        paged, dtype, _, states = kinds.pop()
        if kinds or states or len(paged) != 2 or paged[0] != paged[1]:
            raise AtbError(
                f"kv_spec: {self._config.model_type}'s layers do not all keep K and V of one shape; "
                "layer_specs says what each keeps"
            )
        return KVSpec(len(self.layer_specs), *paged[0], dtype)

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
        # An unsupported model is the cause to name, whatever its files look like.
        read_config(config, str(source.path / "config.json"))
        return cls(config, source.tensors(), _origin=str(source.path), **options)


def _layer_specs(
    specs: Sequence[LayerSpec], dtype: torch.dtype, wanted: str | torch.dtype | None, device: torch.device
) -> tuple[LayerSpec, ...]:
    if wanted is None:
        return tuple(spec._replace(dtype=dtype) for spec in specs)
    expect(str(wanted).removeprefix("torch.") == "int8", "kv_cache_dtype", "'int8' or None", repr(wanted))
    expect(device.type == "cpu", "kv_cache_dtype", f"None on {device.type}, as only CPUs have its kernels", "'int8'")
    expect(all(len(spec.paged) != 1 for spec in specs), "kv_cache_dtype", "None, as the model keeps a latent", "'int8'")
    return tuple(
        spec._replace(paged=tuple((heads, width + SCALE_BYTES) for heads, width in spec.paged), dtype=torch.int8)
        for spec in specs
    )


def _cut_latent(spec: LayerSpec, device: torch.device) -> LayerSpec:
    """For a vendor's attention, which has no window over a latent."""
    if len(spec.paged) != 1 or spec.window:
        return spec
    [(heads, whole)] = spec.paged
    return spec._replace(paged=tuple((heads, width) for width in backend_for(device).latent_widths(whole, spec.dtype)))


def _checked_step(
    specs: Sequence[LayerSpec], batch: Batch, kv: KVMemory, lora: LoraBatch | None, extras: Mapping[str, Any]
) -> Step:
    for name in extras.keys() - set(known := Step._fields[3:]):
        raise AtbError(f"{name}: no such argument; a step takes {', '.join(known)}")
    expect(len(kv) == len(specs), "kv", f"K and V for each of {len(specs)} layers", len(kv))
    step = Step(batch, [tuple(layer) for layer in kv], lora, **extras)
    for i, (spec, layer) in enumerate(zip(specs, step.kv, strict=True)):
        count = len(spec.paged) + len(spec.states)
        expect(len(layer) == count, f"kv[{i}]", f"{count} tensors, as layer_specs says", len(layer))
        expect(not spec.states or step.state_ids is not None, "state_ids", "each sequence's row of the states", None)
    paired = (step.window_table is None) == (step.window_slots is None)
    expect(paired, "window_table and window_slots", "both or neither", "one")
    return step


def _dtype(argument: str, value: str | torch.dtype | None) -> torch.dtype | None:
    name = str(value).removeprefix("torch.")
    expect(value is None or name in _DTYPES, argument, f"one of {', '.join(_DTYPES)}", repr(value))
    return _DTYPES.get(name)
