import json

import pytest
import torch
from safetensors.torch import save_file

from helpers import randn


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A small random llama with a long context."""
    folder, hidden, layers = tmp_path_factory.mktemp("llama"), 64, 2
    config = {
        "model_type": "llama",
        "hidden_size": hidden,
        "intermediate_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": 2,
        "vocab_size": 100,
        "max_position_embeddings": 65536,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
    }
    weights = {name: randn(100, hidden) for name in ("model.embed_tokens", "lm_head")}
    weights["model.norm"] = torch.ones(hidden)
    projections = [f"self_attn.{x}_proj" for x in "qkvo"] + [f"mlp.{x}_proj" for x in ("gate", "up", "down")]
    for i in range(layers):
        weights |= {f"model.layers.{i}.{name}": randn(hidden, hidden) / 8 for name in projections}
        weights |= {f"model.layers.{i}.{name}_layernorm": torch.ones(hidden) for name in ("input", "post_attention")}
    (folder / "config.json").write_text(json.dumps(config))
    save_file({f"{name}.weight": weight for name, weight in weights.items()}, folder / "model.safetensors")
    return folder
