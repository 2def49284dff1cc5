"""GGUF files of transformers' models, written by the gguf package and laid out as llama.cpp's converter does."""

import copy
import re
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Kind

ARCHITECTURES = {"llama": "llama", "mistral": "llama", "mixtral": "llama", "qwen3_moe": "qwen3moe"}
# The package reads these kinds, but cannot make them. Any bytes are a valid block, once its halves are numbers.
HALVES = {"Q2_K": 80, "Q3_K": 108, "Q4_K": 0, "Q5_K": 0, "Q6_K": 208, "IQ4_NL": 0, "IQ4_XS": 0, "IQ3_S": 0}


def quantized(values, kind):
    """Rows of bytes. Where they are random, they stand for values of about the same size."""
    if kind not in HALVES:
        return gguf.quants.quantize(values, Kind[kind])
    (block, size), random = gguf.GGML_QUANT_SIZES[Kind[kind]], np.random.default_rng(values.view("u4").sum())
    blocks = random.integers(256, size=(values.size // block, size), dtype=np.uint8)
    halves = blocks[:, HALVES[kind] :][:, : 4 if kind in ("Q2_K", "Q4_K", "Q5_K") else 2].view(np.float16)
    halves[:] = random.uniform(-1, 1, halves.shape)
    halves *= values.std() / gguf.quants.dequantize(blocks, Kind[kind]).std()
    return blocks.reshape(*values.shape[:-1], -1)


def metadata_of(config):
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": float(config.rope_parameters["rope_theta"]),
        "expert_count": getattr(config, "num_local_experts", None),
        "expert_used_count": getattr(config, "num_experts_per_tok", None),
        "expert_feed_forward_length": getattr(config, "moe_intermediate_size", None),
    }


def vocabulary_of(folder, pre):
    """The metadata of a folder's byte-pair tokenizer."""
    from transformers import AutoTokenizer

    tokenizer, special = AutoTokenizer.from_pretrained(folder), gguf.SpecialVocab(Path(folder), load_merges=True)
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    added = {i: 3 if token.special else 4 for i, token in tokenizer.added_tokens_decoder.items()}
    keys = {"model": "gpt2", "pre": pre, "tokens": tokens, "merges": special.merges or None}
    keys |= {"token_type": [added.get(i, 1) for i in range(len(tokens))]}
    keys |= {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    template = {"tokenizer.chat_template": tokenizer.chat_template}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | template


def _tensors(model, architecture):
    """GGUF's name for each weight, and a view of the weight whose rows are in GGUF's order once it is flattened."""
    config = model.config
    [number] = [number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture]
    names = gguf.get_tensor_name_map(number, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if layer := re.match(r"model\.layers\.(\d+)\.mlp\.experts\.(\w+)_proj", name):
            parts = layer[2].split("_")
            for part, half in zip(parts, weight.chunk(len(parts), 1), strict=True):
                yield f"blk.{layer[1]}.ffn_{part}_exps.weight", half, half.shape
            continue
        view = weight
        if architecture == "llama" and re.search("[qk]_proj", name):
            heads = config.num_attention_heads if "q_proj" in name else config.num_key_value_heads
            view = weight.unflatten(0, (heads, 2, -1)).swapaxes(1, 2)
        yield names.get_name(name, (".weight", ".bias")), view, weight.shape


def save_gguf(path, model, kinds="F32", *, own=None, metadata=None, tensors=None, **options):
    """Gives a copy of the model with the weights that the gguf package reads from the file.

    `kinds` is that of the matrices, or a function of their names. `own` are keys under the architecture's name.
    None leaves a key or a tensor out.
    """
    model, family = copy.deepcopy(model).requires_grad_(False), model.config.model_type
    architecture = ARCHITECTURES.get(family, family)
    keys = {f"{architecture}.{key}": value for key, value in (metadata_of(model.config) | (own or {})).items()}
    written = {}
    for name, view, shape in _tensors(model, architecture):
        kind = "F32" if len(shape) == 1 or "gate_inp" in name else kinds(name) if callable(kinds) else kinds
        written[name] = data, _ = quantized(view.reshape(shape).contiguous().numpy(), kind), Kind[kind]
        view.copy_(torch.from_numpy(gguf.quants.dequantize(data, Kind[kind]).copy()).view(view.shape))
    write_gguf(path, architecture, keys | (metadata or {}), written | (tensors or {}), **options)
    return model


def write_gguf(path, architecture, metadata, tensors, **options):
    """A tensor is an array, or its bytes and its kind."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in metadata.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        if tensor is not None:
            data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
            writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
