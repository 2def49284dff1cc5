"""Makes models of newer families, with random weights at real widths and a few layers, for `atb bench model`.

python benchmarks/families.py FOLDER [NAME...]     each model goes into FOLDER/NAME, unless it is there already

They have SmolLM2's tokenizer, which llama.cpp's converter knows. Its size keeps the head's share of a step about that
in the whole model.
"""

import sys
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
COMMON = {"vocab_size": 49152, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2}
YARN = {"rope_type": "yarn", "factor": 40.0, "original_max_position_embeddings": 4096, "rope_theta": 1e4}

# What differs from transformers' defaults.
MODELS = {
    "gemma3-4b": {
        "model_type": "gemma3_text",
        "num_hidden_layers": 6,
        "hidden_size": 2560,
        "intermediate_size": 10240,
        "sliding_window": 1024,
    },
    "gpt-oss-20b": {"model_type": "gpt_oss", "num_hidden_layers": 2, "num_local_experts": 32},
    "deepseek-v2-lite": {
        "model_type": "deepseek_v2",
        "num_hidden_layers": 4,
        "hidden_size": 2048,
        "intermediate_size": 10944,
        "moe_intermediate_size": 1408,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "n_routed_experts": 64,
        "num_experts_per_tok": 6,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        "q_lora_rank": None,
        "max_position_embeddings": 163840,
        "rope_parameters": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707},
    },
    "qwen3.5-4b": {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 4,
        "hidden_size": 2560,
        "intermediate_size": 9216,
        "tie_word_embeddings": True,
    },
}


def make(folder: Path, fields: dict) -> None:
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.for_model(**COMMON, **fields), dtype="bfloat16").save_pretrained(folder)
    AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder)


if __name__ == "__main__":
    home, *names = sys.argv[1:]
    for name in names or MODELS:
        if not (Path(home, name) / "tokenizer.json").exists():
            make(Path(home, name), MODELS[name])
