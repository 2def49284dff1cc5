"""A model's weights, checked against its config and offered to the graph as constants."""

import re
from collections.abc import Callable, Mapping
from functools import partial

import torch

from atb_py.errors import AtbError, expect
from atb_py.graphs.ir.constants import Constant
from atb_py.models.checkpoints.checkpoint import Checkpoint
from atb_py.models.checkpoints.config import ModelConfig
from atb_py.models.checkpoints.experts import stored_pieces
from atb_py.models.checkpoints.sharding import Shard
from atb_py.tiling.base.spec import Shape, TensorSpec

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"

# Told the name of each weight as it is read, and how many there are.
Progress = Callable[[str, int], None]


def weight_shapes(config: ModelConfig) -> dict[str, Shape]:
    layers = range(config.num_hidden_layers)
    shapes = {f"model.layers.{i}.{name}": s for i in layers for name, s in _layer_shapes(config, i).items()}
    vocabulary = (config.vocab_size, config.hidden_size)
    return {EMBEDDING: vocabulary, **shapes, "model.norm.weight": (config.hidden_size,), HEAD: vocabulary}


def _layer_shapes(config: ModelConfig, index: int) -> dict[str, Shape]:
    hidden, inner, head = config.hidden_size, config.intermediate_size, config.head_size
    queries, keys = config.num_attention_heads * head, config.kv_heads * head
    layer: dict[str, Shape] = {
        "input_layernorm.weight": (hidden,),
        "post_attention_layernorm.weight": (hidden,),
    }
    if config.qk_norm:
        layer |= {"self_attn.q_norm.weight": (head,), "self_attn.k_norm.weight": (head,)}
    blocks = {"self_attn": {"q": (queries, hidden), "k": (keys, hidden), "v": (keys, hidden), "o": (hidden, queries)}}
    if config.has_experts(index):
        layer["mlp.gate.weight"] = (config.num_experts, hidden)
        layer["mlp.experts.gate_up_proj"] = (config.num_experts, 2 * config.expert_size, hidden)
        layer["mlp.experts.down_proj"] = (config.num_experts, hidden, config.expert_size)
    else:
        blocks["mlp"] = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
    for block, projections in blocks.items():
        for name, shape in projections.items():
            layer[f"{block}.{name}_proj.weight"] = shape
            if config.has_bias(name):
                layer[f"{block}.{name}_proj.bias"] = shape[:1]
    return layer


def as_constants(
    shard: Shard, tensors: Mapping[str, torch.Tensor], dtype: torch.dtype, progress: Progress | None
) -> dict[str, Constant]:
    """Nothing is read until a plan needs it. Matrices take `dtype`; vectors are small, and stay in fp32."""
    config, shapes = shard.config, weight_shapes(shard.config)
    found = tensors.shapes if isinstance(tensors, Checkpoint) else {n: tuple(t.shape) for n, t in tensors.items()}
    tied = config.tie_word_embeddings and (HEAD not in found or _head_is_embedding(tensors))
    if tied:
        del shapes[HEAD]
    pieces = {name: stored_pieces(config.model_type, name, shape, found) for name, shape in shapes.items()}
    if tied and HEAD in found and EMBEDDING not in found:  # of two names for one tensor, safetensors saves either
        pieces[EMBEDDING] = {HEAD: shapes[EMBEDDING]}
    stored = {name: shape for group in pieces.values() for name, shape in group.items()}
    _check(config, stored, found)

    def read_stored(name: str, weight: str) -> torch.Tensor:
        tensor = tensors[name].detach()
        plain = tensor.is_floating_point() and tensor.element_size() > 1
        expect(plain, name, "floats of 16 bits or more, not a pre-quantized checkpoint", tensor.dtype)
        if progress:
            progress(name, len(stored))
        return shard.cut(weight, tensor).to(dtype if tensor.dim() > 1 else torch.float32)

    def read(name: str) -> torch.Tensor:
        parts = [read_stored(piece, name) for piece in pieces[name]]
        return (torch.cat(parts) if len(parts) > 1 else parts[0]).view(specs[name].shape)

    specs = {
        name: TensorSpec(shard.shape(name, s), dtype if len(s) > 1 else torch.float32) for name, s in shapes.items()
    }
    constants = {name: Constant(spec, partial(read, name)) for name, spec in specs.items()}
    return {HEAD: constants[EMBEDDING], **constants}


def _head_is_embedding(tensors: Mapping[str, torch.Tensor]) -> bool:
    """A config may say "tied" over a head that was trained apart. As in transformers, the tensors decide."""
    return EMBEDDING not in tensors or torch.equal(tensors[HEAD], tensors[EMBEDDING])


def _check(config: ModelConfig, wanted: Mapping[str, Shape], found: Mapping[str, Shape]) -> None:
    for name, shape in wanted.items():
        if name not in found:
            raise AtbError(f"the checkpoint has no tensor {name}")
        expect(found[name] == shape, name, f"shape {list(shape)}, as config.json has it", list(found[name]))
    for name in sorted(found.keys() - wanted.keys() - {HEAD}):
        layer = re.match(r"model\.layers\.(\d+)\.", name)
        cut_off = layer and int(layer[1]) >= config.num_hidden_layers
        if not cut_off and not name.endswith("rotary_emb.inv_freq"):
            raise AtbError(f"the checkpoint has a tensor {name}, for which its config.json has no use")
