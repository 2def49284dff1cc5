"""How the files beside this were made: by llama.cpp's converter, as llama-cpp-python 0.3.36 has it.

    PYTHONPATH=tests/support:.peers/llama.cpp:.peers/llama.cpp/gguf-py:.peers/llama.cpp/packages python make.py

A matrix has only three values, which Q8_0 holds exactly however the converter rearranges them. So a file must give
the very logits that transformers gives for the model that it was made from, and those are kept too.
"""

import gzip
import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import conversion
import gguf
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tiny_models import logits_of, random_model, small_config

HERE, VOCABULARY = Path(__file__).parent, 24
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}


def rope(rope_type, **fields):
    return {"rope_type": rope_type, "rope_theta": 500.0, **fields}


def yarn(**fields):
    return rope("yarn", factor=16.0, original_max_position_embeddings=16, **fields)


def two_ropes(full):
    return {"full_attention": full, "sliding_attention": {"rope_type": "default", "rope_theta": 70.0}}


EXPERTS = {"moe_intermediate_size": 32, "num_experts_per_tok": 2}
GROUPS = EXPERTS | {"n_group": 4, "topk_group": 1, "routed_scaling_factor": 2.5}
LATENT = GROUPS | {"num_attention_heads": 2, "num_key_value_heads": 2, "qk_nope_head_dim": 32, "v_head_dim": 16}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.3, "attention_multiplier": 0.1, "logits_scaling": 4.0}
GEMMA_4 = {"global_head_dim": 32, "vocab_size_per_layer_input": VOCABULARY, "final_logit_softcapping": 3.0}
ALTERNATING = ["sliding_attention", "full_attention"]
DELTA = {"layer_types": ["linear_attention", "full_attention"], "linear_num_value_heads": 6}
DELTA_EXPERTS = DELTA | EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 64}
LONG = {"short_factor": [1.0, 1.5, 2.0], "long_factor": [1.0, 3.0, 9.0], "original_max_position_embeddings": 16}

MODELS = {
    "gemma2": ("gemma2", {"attn_logit_softcapping": 0.7, "final_logit_softcapping": 3.0, "query_pre_attn_scalar": 16}),
    "gemma3": (
        "gemma3_text",
        {"num_hidden_layers": 6, "query_pre_attn_scalar": 16, "rope_parameters": two_ropes(rope("linear", factor=8.0))},
    ),
    "gemma4": (
        "gemma4_text",
        GEMMA_4
        | {"num_hidden_layers": 4, "layer_types": ALTERNATING * 2, "num_kv_shared_layers": 2}
        | {"use_double_wide_mlp": True, "hidden_size_per_layer_input": 32},
    ),
    "gemma4-experts": (
        "gemma4_text",
        GEMMA_4
        | {"layer_types": ALTERNATING, "enable_moe_block": True, "num_experts": 4, "moe_intermediate_size": 32}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0},
    ),
    "gpt-oss": ("gpt_oss", {"num_local_experts": 4, "rope_parameters": yarn(truncate=False)}),
    "phi3": (
        "phi3",
        {
            "original_max_position_embeddings": 16,
            "rope_parameters": rope("longrope", partial_rotary_factor=0.75, **LONG),
        },
    ),
    "mistral3": (
        "ministral3",
        {"sliding_window": None, "rope_parameters": yarn(llama_4_scaling_beta=0.3, mscale=1.0, mscale_all_dim=1.0)},
    ),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}),
    "granite": ("granite", GRANITE),
    "granite-4": (
        "granitemoehybrid",
        GRANITE
        | {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 64}
        | {"layer_types": ["attention"] * 2, "position_embedding_type": "rope", "mamba_n_heads": 4},
    ),
    "olmo2": ("olmo2", {}),
    "olmo2-3": ("olmo3", {"layer_types": ALTERNATING, "rope_parameters": two_ropes(yarn(attention_factor=1.2772589))}),
    "glm4moe": ("glm4_moe", GROUPS | {"use_qk_norm": True, "attention_bias": True}),
    "deepseek2": ("deepseek_v3", LATENT | {"rope_parameters": yarn(mscale=1.0, mscale_all_dim=1.0)}),
    "deepseek2-v2": (
        "deepseek_v2",
        LATENT
        | {"q_lora_rank": None, "topk_method": "group_limited_greedy"}
        | {"rope_parameters": yarn(mscale=0.707, mscale_all_dim=0.707)},
    ),
    "qwen35": ("qwen3_5_text", DELTA),
    "qwen35moe": ("qwen3_5_moe_text", DELTA_EXPERTS),
    "qwen3next": ("qwen3_next", DELTA_EXPERTS),
}
# Earlier converters left these tensors whole.
EARLIER = {"deepseek2-v2": "kv_b_proj", "qwen3next-earlier": "in_proj_qkvz"}
MODELS["qwen3next-earlier"] = MODELS["qwen3next"]


def with_mxfp4_experts(model, tensors, config):
    config["quantization_config"] = {"quant_method": "mxfp4"}
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, depth, rows = tensors.pop(name).shape
        blocks = torch.randint(256, (experts, rows, depth // 32, 16), dtype=torch.uint8)
        scales = torch.randint(122, 125, blocks.shape[:3], dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        model.get_parameter(name).copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))


def with_a_drafting_layer(tensors, config):
    config["num_nextn_predict_layers"] = 1
    tensors["model.layers.2.enorm.weight"] = torch.ones(32)


def save(name, folder):
    family, options = MODELS[name]
    model = random_model(small_config(family, **SIZES | options))
    for key, weight in model.named_parameters():
        if weight.dim() > 1 and not key.endswith("bias"):
            weight.copy_(torch.randint(-1, 2, weight.shape) * 127 / 512)
    model.save_pretrained(folder)
    tensors, config = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    config.pop("num_nextn_predict_layers", None)
    config |= {"layer_types": options["layer_types"]} if "layer_types" in options else {}  # as the hub spells them
    if family == "gpt_oss":
        with_mxfp4_experts(model, tensors, config)
    if family == "glm4_moe":
        with_a_drafting_layer(tensors, config)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps({"model": {"vocab": [0] * VOCABULARY}, "added_tokens": []}))
    return model, config


def convert(name, folder, config):
    kind = conversion.get_model_class(config["architectures"][0])
    kind.no_mtp = "num_nextn_predict_layers" not in config
    outer = kind(folder, gguf.LlamaFileType.MOSTLY_Q8_0, folder / "out.gguf", eager=True, model_name=name)
    converter = getattr(outer, "impl", outer)
    converter.set_vocab = lambda: converter.gguf_writer.add_tokenizer_model("none")
    if whole := EARLIER.get(name):
        modify = converter.modify_tensors
        converter.modify_tensors = lambda tensor, key, layer: (
            [(converter.map_tensor_name(key), tensor)] if whole in key else modify(tensor, key, layer)
        )
    converter.write()
    (HERE / f"{name}.gguf.gz").write_bytes(gzip.compress((folder / "out.gguf").read_bytes(), mtime=0))


def main():
    kept = HERE / "logits.safetensors"
    logits = load_file(kept) if sys.argv[1:] else {}
    for name in sys.argv[1:] or MODELS:
        with TemporaryDirectory() as folder:
            model, config = save(name, Path(folder))
            logits[name] = logits_of(model, list(range(VOCABULARY)))
            convert(name, Path(folder), config)
    save_file({name: tensor.clone() for name, tensor in logits.items()}, kept)


if __name__ == "__main__":
    main()
