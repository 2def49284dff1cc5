"""The vLLM plug-in. vLLM schedules and serves, and our decoder does each step.

This module holds the entry points, which every vLLM in the environment loads, and so imports nothing of vLLM's.
The private modules beside it are all that touches vLLM's internals.
"""

import importlib.util
import os
from importlib import metadata
from pathlib import Path

import torch

from atb_py.errors import AtbError, expect

NAME = "atb"
VERSION = "0.35.0"
QUANTIZE, PRECISION, GGUF = "atb_quantize", "atb_precision", "atb_gguf"  # keys of vLLM's additional config


def _is_chosen() -> bool:
    """By default vLLM runs every plug-in that it finds. Ours acts only when it is named."""
    return NAME in os.environ.get("VLLM_PLUGINS", "").split(",")


def check_environment() -> None:
    try:
        version = metadata.version("vllm").partition("+")[0]
    except metadata.PackageNotFoundError:
        raise AtbError(f"serving needs vLLM {VERSION}; `make serve` sets it up, as docs/serving.md describes") from None
    expect(version == VERSION, "vLLM", f"version {VERSION}, whose internals the plug-in is written against", version)
    kind = accelerator()
    if kind and not (ascend_plug_ins() if kind == "npu" else _has_kernels()):
        needed = "vllm-ascend" if kind == "npu" else "vLLM's own CUDA build"
        raise AtbError(
            f"serving on this machine's {kind} device needs {needed}; without it the plug-in serves on CPU only, "
            "once you hide the device with an empty CUDA_VISIBLE_DEVICES or ASCEND_RT_VISIBLE_DEVICES"
        )


def accelerator() -> str | None:
    """Where there is one, vLLM's own platform and runner serve, and only the model is ours."""
    device = torch.accelerator.current_accelerator(check_available=True)
    return device.type if device and device.type in ("cuda", "npu") else None


def ascend_plug_ins() -> list[str]:
    """To name ours shuts out all others. vllm-ascend's are needed, but for its models, which would replace ours."""
    points = [
        point for kind in ("platform", "general") for point in metadata.entry_points(group=f"vllm.{kind}_plugins")
    ]
    return [point.name for point in points if point.module == "vllm_ascend" and point.attr != "register_model"]


def _has_kernels() -> bool:
    spec = importlib.util.find_spec("vllm")
    return bool(spec and spec.origin and any(Path(spec.origin).parent.glob("_C*.so")))


def platform() -> str | None:
    """vLLM swallows an error raised here, so it is `register` that tells why the environment will not do."""
    if not _is_chosen():
        return None
    check_environment()
    return None if accelerator() else f"{__name__}.cpu_platform.AtbPlatform"


def register() -> None:
    if not _is_chosen():
        return
    check_environment()

    from transformers.models.auto import modeling_auto
    from vllm import ModelRegistry
    from vllm.config import ModelConfig, VllmConfig
    from vllm.model_executor.models.adapters import as_embedding_model
    from vllm.model_executor.models.config import MODELS_CONFIG_MAP

    from atb_py.integrations.vllm.config import ConfigCheck
    from atb_py.integrations.vllm.model import AtbForCausalLM

    causal, wrapped = (
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    )
    writers = {*causal.values(), *wrapped.values()}
    embedders = {name.removesuffix("ForCausalLM") + "Model" for name in writers if name.endswith("ForCausalLM")}
    for names, model in ((embedders, as_embedding_model(AtbForCausalLM)), (writers, AtbForCausalLM)):
        for name in names:
            ModelRegistry.register_model(name, model)
            MODELS_CONFIG_MAP[name] = ConfigCheck

    # To name its own fallback, vLLM looks into a multimodal family's processor, which may need torchvision.
    fallback, ours = ModelConfig._get_transformers_backend_cls, writers | embedders
    ModelConfig._get_transformers_backend_cls = lambda config: (
        fallback(config) if config.model_impl == "transformers" or ours.isdisjoint(config.architectures) else ""
    )

    lacking = VllmConfig._get_standalone_cpu_model_runner_unsupported_features
    VllmConfig._get_standalone_cpu_model_runner_unsupported_features = lambda config: [
        feature
        for feature in lacking(config)
        if feature != "speculative decoding"  # our runner adds it
    ]
