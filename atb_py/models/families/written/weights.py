"""A model's weights, checked against its config and cut for one rank. Nothing large is read."""

import re
from collections.abc import Iterable, Mapping

from atb_py.errors import AtbError
from atb_py.models.families.written.config import ModelConfig
from atb_py.models.families.written.sharding import Shard
from atb_py.models.stored import Stored, Tensors, are_tied, is_idle, join, warn_of_left_out
from atb_py.tiling.base.spec import Shape

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"

_LAYER = re.compile(r"model\.layers\.(\d{1,9})\.")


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
    if mixture := config.mixture(index):
        layer["mlp.gate.weight"] = (mixture.experts, hidden)
        layer["mlp.experts.gate_up_proj"] = (mixture.experts, 2 * mixture.width, hidden)
        layer["mlp.experts.down_proj"] = (mixture.experts, hidden, mixture.width)
    else:
        blocks["mlp"] = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
    for block, projections in blocks.items():
        for name, shape in projections.items():
            layer[f"{block}.{name}_proj.weight"] = shape
            if config.has_bias(name):
                layer[f"{block}.{name}_proj.bias"] = shape[:1]
    return layer


def shard_weights(shard: Shard, tensors: Tensors) -> Tensors:
    """This rank's slice of each weight that the config asks for."""
    config, shapes = shard.config, weight_shapes(shard.config)
    found = {name: tensors[spelling] for name, spelling in _spellings(tensors).items()}
    tied = config.tie_word_embeddings and are_tied(found.get(HEAD), found.get(EMBEDDING))
    if tied:
        del shapes[HEAD]
    # Of two names for one tensor, safetensors saves either.
    renamed = {EMBEDDING: HEAD} if tied and HEAD in found and EMBEDDING not in found else {}
    pieces = {name: _pieces(config, renamed.get(name, name), shape, found) for name, shape in shapes.items()}
    used = {name for group in pieces.values() for name in group}
    _check_unused(config, (name for name in found.keys() - used - {HEAD} if not is_idle(name, found)))

    def whole(name: str) -> Stored:
        parts = [shard.cut_stored(name, found[piece]) for piece in pieces[name]]
        if len(parts) == 1 and len(parts[0].shape) == len(shapes[name]):
            return parts[0]
        shape = shard.shape(name, shapes[name])
        return join(parts, 0).map_rows(shape, lambda rows: rows.unflatten(0, shape[:-1]))

    weights = Tensors({name: whole(name) for name in shapes})
    if weights[EMBEDDING].order is not None:
        weights[EMBEDDING] = weights[EMBEDDING].widen("an embedding's columns cannot be sorted")
    return Tensors({HEAD: weights[EMBEDDING], **weights})


def _spellings(names: Iterable[str]) -> dict[str, str]:
    """What the checkpoint calls each tensor, by its standard name."""
    spelled: dict[str, str] = {}
    for name in names:
        if (other := spelled.setdefault(standard_name(name), name)) != name:
            raise AtbError(f"the checkpoint has one tensor twice, as {other} and as {name}")
    return spelled


def _pieces(config: ModelConfig, weight: str, shape: Shape, found: Mapping[str, Stored]) -> list[str]:
    """The checkpoint's tensors that make up a weight when they are laid end to end. Mostly that is just itself."""
    pieces, block = {weight: shape}, "mlp"
    if (layer := _LAYER.match(weight)) and (mixture := config.mixture(int(layer[1]))):
        block, gate, up, down = mixture.saved_as
        prefix, _, last = weight.rpartition(".")
        if weight not in found and (parts := {"gate_up_proj": (gate, up), "down_proj": (down,)}.get(last)):
            piece = (shape[1] // len(parts), shape[2])
            pieces = {f"{prefix}.{e}.{part}.weight": piece for e in range(mixture.experts) for part in parts}
    for name, wanted in pieces.items():
        if name not in found:
            raise AtbError(f"the checkpoint has no tensor {name.replace('.mlp.', f'.{block}.')}")
        found[name].check(name, wanted)
    return list(pieces)


def _check_unused(config: ModelConfig, names: Iterable[str]) -> None:
    """One within the model's own modules means that the config describes another model. A further head does not."""
    others = []
    for name in sorted(names):
        layer = _LAYER.match(name)
        if layer and int(layer[1]) >= config.num_hidden_layers:
            continue
        if layer or name.startswith(("model.embed_tokens.", "model.norm.", "lm_head.")):
            raise AtbError(f"the checkpoint has a tensor {name}, for which its config has no use")
        others.append(name)
    warn_of_left_out(others)
