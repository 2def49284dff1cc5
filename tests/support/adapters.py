"""Random LoRA adapters in PEFT's files, each with the model that merging it gives."""

import copy
import json
import math

import torch
from safetensors.torch import save_file

PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


def save_adapter(folder, model, *, seed=0, targets=PROJECTIONS, size=0.1, **options):
    """The patterns among the options must be plain endings of modules' names."""
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 6, "target_modules": list(targets)} | options
    merged, tensors, random = copy.deepcopy(model).requires_grad_(False), {}, torch.Generator().manual_seed(seed)

    def setting(name, patterns, default):
        return next((value for end, value in config.get(patterns, {}).items() if name.endswith(end)), config[default])

    for name, module in merged.named_modules():
        if name.endswith(targets):
            rank, alpha = setting(name, "rank_pattern", "r"), setting(name, "alpha_pattern", "lora_alpha")
            a = size * torch.randn(rank, module.in_features, generator=random)
            b = size * torch.randn(module.out_features, rank, generator=random)
            module.weight += alpha / (math.sqrt(rank) if config.get("use_rslora") else rank) * b @ a
            tensors |= {f"base_model.model.{name}.lora_A.weight": a, f"base_model.model.{name}.lora_B.weight": b}
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder, merged
