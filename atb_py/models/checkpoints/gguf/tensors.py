"""A GGUF file's tensors, under transformers' names and in its order of rows."""

import re
from collections.abc import Mapping

from atb_py.errors import AtbError, expect
from atb_py.models.families.written.config import ModelConfig
from atb_py.models.stored import Stored, Tensors, join

_OUTER = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_IN_LAYER = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
}
_EXPERTS = {"ffn_gate_up_exps.weight": "mlp.experts.gate_up_proj", "ffn_down_exps.weight": "mlp.experts.down_proj"}


def standard_tensors(found: Mapping[str, Stored], config: ModelConfig, *, permuted: bool) -> Tensors:
    tensors = Tensors()
    for name, stored in _with_joined_experts(found).items():
        expect(len(stored.shape) > 1 or not stored.is_quantized, repr(name[:100]), "floats", "a quantized vector")
        turns = permuted and re.search(r"\.attn_[qk]\.", name)
        tensors[_standard_name(name, config)] = _unpermuted(name, stored, config.head_size) if turns else stored
    return tensors


def _standard_name(name: str, config: ModelConfig) -> str:
    if match := re.fullmatch(r"(?:blk\.(0|[1-9][0-9]{0,8})\.)?((\w+)\.(weight|bias))", name):
        layer, whole, module, last = match.groups()
        if layer is None and module in _OUTER:
            return f"{_OUTER[module]}.{last}"
        if layer and int(layer) < config.num_hidden_layers and (module in _IN_LAYER or whole in _EXPERTS):
            return f"model.layers.{layer}.{_EXPERTS.get(whole) or f'{_IN_LAYER[module]}.{last}'}"
    raise AtbError(f"has a tensor {name[:100]!r}, for which this {config.model_type} model has no use")


def _with_joined_experts(found: Mapping[str, Stored]) -> dict[str, Stored]:
    tensors = dict(found)
    for name in [name for name in found if name.endswith(".ffn_gate_exps.weight")]:
        gate, up = tensors.pop(name), tensors.pop(other := name.replace("_gate_", "_up_"), None)
        if up is None or up.shape != gate.shape or len(gate.shape) != 3:
            raise AtbError(f"{name} and {other}: expected two stacks of matrices, of one shape")
        tensors[name.replace("_gate_", "_gate_up_")] = join([gate, up], 1)
    return tensors


def _unpermuted(name: str, stored: Stored, head_size: int) -> Stored:
    """llama.cpp rotates neighbours, so its converter interleaves the two halves of each head."""
    whole = head_size % 2 == 0 and stored.shape[0] % head_size == 0
    expect(whole, name, f"whole heads of an even size, {head_size}", list(stored.shape))
    pairs = (-1, head_size // 2, 2)
    return stored.map_rows(stored.shape, lambda rows: rows.unflatten(0, pairs).transpose(1, 2).flatten(0, 2))
