"""The architectures that load, by GGUF's names."""

import reprlib
from collections.abc import Mapping
from typing import Any

from atb_py.errors import expect
from atb_py.models.checkpoints.gguf.architectures import deepseek, gemma, gpt_oss, llama, olmo2, phi3, qwen, qwen35
from atb_py.models.checkpoints.gguf.architectures.architecture import Architecture

ARCHITECTURES: dict[str, type[Architecture]] = {
    "llama": llama.Llama,
    "mistral3": llama.Mistral3,
    "smollm3": llama.SmolLm3,
    "granite": llama.Granite,
    "qwen2": qwen.Qwen2,
    "qwen3": qwen.Qwen3,
    "qwen3moe": qwen.Qwen3Moe,
    "qwen3next": qwen35.Qwen3Next,
    "qwen35": qwen35.Qwen35,
    "qwen35moe": qwen35.Qwen35Moe,
    "gemma2": gemma.Gemma2,
    "gemma3": gemma.Gemma3,
    "gemma4": gemma.Gemma4,
    "gpt-oss": gpt_oss.GptOss,
    "phi3": phi3.Phi3,
    "olmo2": olmo2.Olmo2,
    "deepseek2": deepseek.Deepseek2,
    "glm4moe": deepseek.Glm4Moe,
}


def architecture_of(metadata: Mapping[str, Any]) -> str:
    name, kind = metadata.get("general.architecture"), metadata.get("general.type", "model")
    known = isinstance(name, str) and name in ARCHITECTURES
    expect(known, "general.architecture", f"one of {', '.join(ARCHITECTURES)}", reprlib.repr(name))
    expect(kind == "model", "general.type", "a model", reprlib.repr(kind))
    return str(name)
