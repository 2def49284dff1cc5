"""The vLLM plug-in. vLLM schedules and serves, and our decoder does each step.

This module holds the entry points, which every vLLM in the environment loads, and so imports nothing of vLLM's.
The private modules beside it are all that touches vLLM's internals.
"""

import os
from importlib import metadata

import torch

from atb_py.errors import AtbError, expect

NAME = "atb"
VERSION = "0.35.0"
QUANTIZE, PRECISION, GGUF = "atb_quantize", "atb_precision", "atb_gguf"  # keys of vLLM's additional config
_FAMILIES = ("Llama", "Ministral", "Mistral", "Mixtral", "Qwen2", "Qwen3", "Qwen3Moe")
ARCHITECTURES = tuple(family + kind for kind in ("ForCausalLM", "Model") for family in _FAMILIES)  # the second embed


def _is_chosen() -> bool:
    """By default vLLM runs every plug-in that it finds. Ours acts only when it is named."""
    return NAME in os.environ.get("VLLM_PLUGINS", "").split(",")


def check_environment() -> None:
    try:
        version = metadata.version("vllm").partition("+")[0]
    except metadata.PackageNotFoundError:
        raise AtbError(f"serving needs vLLM {VERSION}; `make serve` sets it up, as docs/serving.md describes") from None
    expect(version == VERSION, "vLLM", f"version {VERSION}, whose internals the plug-in is written against", version)
    if device := torch.accelerator.current_accelerator(check_available=True):
        raise AtbError(
            f"the vLLM plug-in serves on CPU only, and would leave this machine's {device.type} device idle; "
            "to serve on CPU, hide it with an empty CUDA_VISIBLE_DEVICES or ASCEND_RT_VISIBLE_DEVICES"
        )


def platform() -> str | None:
    """vLLM swallows an error raised here, so it is `register` that tells why the environment will not do."""
    if not _is_chosen():
        return None
    check_environment()
    return f"{__name__}.cpu_platform.AtbPlatform"


def register() -> None:
    if not _is_chosen():
        return
    check_environment()

    from vllm import ModelRegistry
    from vllm.config import VllmConfig
    from vllm.model_executor.models.adapters import as_embedding_model
    from vllm.model_executor.models.config import MODELS_CONFIG_MAP

    from atb_py.integrations.vllm.model import AtbForCausalLM, ConfigCheck

    embedding = as_embedding_model(AtbForCausalLM)
    for architecture in ARCHITECTURES:
        ModelRegistry.register_model(architecture, embedding if architecture.endswith("Model") else AtbForCausalLM)
        MODELS_CONFIG_MAP[architecture] = ConfigCheck

    lacking = VllmConfig._get_standalone_cpu_model_runner_unsupported_features
    VllmConfig._get_standalone_cpu_model_runner_unsupported_features = lambda config: [
        feature
        for feature in lacking(config)
        if feature != "speculative decoding"  # our runner adds it
    ]
