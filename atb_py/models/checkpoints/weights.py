"""A model's weights, checked against its config and offered to the graph as constants."""

import re
import warnings
from collections.abc import Callable, Iterable, Mapping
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

# Told how many tensors have been read, and how many there are.
Progress = Callable[[int, int], None]

# Tables that older tools saved, and that follow from the config.
_BUFFER = re.compile(r"rotary_emb\.|\.(position_ids|masked_bias|causal_mask)$")


def standard_name(name: str) -> str:
    """As in transformers, the base model's prefix may be missing or doubled, and Mixtral's block has two names."""
    name = re.sub(r"^(model\.)*(?=(embed_tokens|layers|norm)\.)", "model.", name)
    return name.replace("model.lm_head.", "lm_head.").replace(".block_sparse_moe.", ".mlp.")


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
    given = tensors.shapes if isinstance(tensors, Checkpoint) else {n: tuple(t.shape) for n, t in tensors.items()}
    spelled = _spellings(given)
    found = {name: given[spelling] for name, spelling in spelled.items()}
    tied = config.tie_word_embeddings and _head_is_embedding(tensors, spelled)
    if tied:
        del shapes[HEAD]
    # Of two names for one tensor, safetensors saves either.
    renamed = {EMBEDDING: HEAD} if tied and HEAD in found and EMBEDDING not in found else {}
    pieces = {name: _pieces(config, renamed.get(name, name), shape, found) for name, shape in shapes.items()}
    stored = {name for group in pieces.values() for name in group}
    _check_unused(config, found.keys() - stored - {HEAD})
    done = set[str]()

    def read_stored(name: str, weight: str) -> torch.Tensor:
        tensor = tensors[spelled[name]].detach()
        plain = tensor.is_floating_point() and tensor.element_size() > 1
        expect(plain, name, "floats of 16 bits or more, not a pre-quantized checkpoint", tensor.dtype)
        if progress:
            done.add(name)
            progress(len(done), len(stored))
        return shard.cut(weight, tensor).to(dtype if tensor.dim() > 1 else torch.float32)

    def read(name: str) -> torch.Tensor:
        parts = [read_stored(piece, name) for piece in pieces[name]]
        return (torch.cat(parts) if len(parts) > 1 else parts[0]).view(specs[name].shape)

    specs = {
        name: TensorSpec(shard.shape(name, s), dtype if len(s) > 1 else torch.float32) for name, s in shapes.items()
    }
    constants = {name: Constant(spec, partial(read, name)) for name, spec in specs.items()}
    return {HEAD: constants[EMBEDDING], **constants}


def _spellings(names: Iterable[str]) -> dict[str, str]:
    """What the checkpoint calls each tensor, by its standard name."""
    spelled: dict[str, str] = {}
    for name in names:
        if (other := spelled.setdefault(standard_name(name), name)) != name:
            raise AtbError(f"the checkpoint has one tensor twice, as {other} and as {name}")
    return spelled


def _head_is_embedding(tensors: Mapping[str, torch.Tensor], spelled: Mapping[str, str]) -> bool:
    """A config may say "tied" over a head that was trained apart. As in transformers, the tensors decide."""
    both = HEAD in spelled and EMBEDDING in spelled
    return not both or torch.equal(tensors[spelled[HEAD]], tensors[spelled[EMBEDDING]])


def _pieces(config: ModelConfig, weight: str, shape: Shape, found: Mapping[str, Shape]) -> list[str]:
    pieces = stored_pieces(config.model_type, weight, shape, found)
    for name, wanted in pieces.items():
        if name not in found:
            saved = name.replace(".mlp.", ".block_sparse_moe.") if config.model_type == "mixtral" else name
            raise AtbError(f"the checkpoint has no tensor {saved}")
        expect(found[name] == wanted, name, f"shape {list(wanted)}, as config.json has it", list(found[name]))
    return list(pieces)


def _check_unused(config: ModelConfig, names: Iterable[str]) -> None:
    """One within the model's own modules means that the config describes another model. A further head does not."""
    others = []
    for name in sorted(names):
        layer = re.match(r"model\.layers\.(\d{1,9})\.", name)
        if _BUFFER.search(name) or (layer and int(layer[1]) >= config.num_hidden_layers):
            continue
        if layer or name.startswith(("model.embed_tokens.", "model.norm.", "lm_head.")):
            raise AtbError(f"the checkpoint has a tensor {name}, for which its config.json has no use")
        others.append(name)
    if others:
        warnings.warn(f"atb-py leaves out {len(others)} tensors of the checkpoint, such as {others[0]!r}", stacklevel=2)
