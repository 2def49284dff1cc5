"""What the plug-in changes in vLLM's config, and what it refuses, before any worker starts."""

import copy
import warnings
from typing import Any, NamedTuple

from vllm.model_executor.models.config import VerifyAndUpdateConfig
from vllm.transformers_utils.config import iter_rope_parameters

from atb_py.errors import AtbError, expect
from atb_py.integrations import vllm as plug_in
from atb_py.models.checkpoints.config import read_config
from atb_py.models.checkpoints.files import ADAPTER_CONFIG
from atb_py.ops.collectives.collective import Ranks


class Settings(NamedTuple):
    """What the decoder is made from. It travels to the workers as `model_config.atb`."""

    config: dict[str, Any]
    quantize: str | None = None
    precision: str = "fast"
    gguf: str | None = None


class ConfigCheck(VerifyAndUpdateConfig):
    """Takes the place of vLLM's own for each architecture, which prepare for its layers and kernels."""

    @staticmethod
    def verify_and_update_model_config(model: Any) -> None:
        model.atb = Settings(copy.deepcopy(model.hf_config.to_dict()))
        definition = read_config(model.atb.config)
        if any(spec.states for spec in definition.layer_specs(Ranks())):
            cause = "its layers keep recurrent states, and the plug-in has only vLLM's pages of K and V"
            raise AtbError(f"{definition.model_type} cannot be served: {cause}; atb.LLM runs it")
        if limit := definition.rope_limit:  # vLLM would share blocks between scalings, and never read a sequence again
            if model.original_max_model_len in (None, -1):
                model.max_model_len = min(model.max_model_len, limit.length)
            wanted = f"at most {limit.length}, past which {definition.model_type}'s rope changes; atb.LLM goes on"
            expect(model.max_model_len <= limit.length, "--max-model-len", wanted, model.max_model_len)
        for part in (model.hf_config, model.hf_text_config):
            for rope in iter_rope_parameters(part):
                rope.pop("mrope_section", None)  # with this, vLLM would give each token of a text three positions
        if getattr(model.hf_config, "quantization_config", None):  # the decoder reads such weights, unknown to vLLM
            model.model_arch_config.quantization_config = None
        if plug_in.accelerator():
            model.enforce_eager = True  # the decoder is compiled already, and replays device graphs of its own

    @staticmethod
    def verify_and_update_config(vllm_config: Any) -> None:
        """Runs before vLLM checks the split without naming a size that would do."""
        model, given = vllm_config.model_config, vllm_config.additional_config
        read_config(model.atb.config).check_split(vllm_config.parallel_config.tensor_parallel_size)
        keys = {plug_in.QUANTIZE: "quantize", plug_in.PRECISION: "precision", plug_in.GGUF: "gguf"}
        model.atb = model.atb._replace(**{name: given[key] for key, name in keys.items() if key in given})
        # vllm-ascend refuses keys that it does not know.
        vllm_config.additional_config = {key: value for key, value in given.items() if key not in keys}
        outputs = vllm_config.structured_outputs_config
        if model.hf_config.model_type == "gpt_oss" and not outputs.reasoning_parser:
            outputs.reasoning_parser = "openai_gptoss"  # as vLLM's own check would
        _refuse_unsupported(vllm_config)
        _notice_adapter(vllm_config)
        vllm_config.load_config.load_format = "safetensors"
        if kind := plug_in.accelerator():
            # It would take all the memory that is free after the warm-up, and our graphs are captured later.
            if vllm_config.cache_config.enable_extensible_kv_cache is None:
                vllm_config.cache_config.enable_extensible_kv_cache = False
            message = f"atb-py: serving on {kind} has never run on real hardware; first run `atb check --device {kind}`"
            warnings.warn(message, stacklevel=2)


def _refuse_unsupported(config: Any) -> None:
    speculation, on_cpu = config.speculative_config, not plug_in.accelerator()
    model, cache, parallel = config.model_config, config.cache_config, config.parallel_config
    asked = {
        "speculative decoding other than ngram": speculation
        and (speculation.custom_method or speculation.method) != "ngram",
        "speculative decoding with watermarks or sampling masks": speculation
        and (config.watermark_config or model.return_sampling_mask),
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "data parallelism": parallel.data_parallel_size > 1,
        "expert parallelism": parallel.enable_expert_parallel,
        "context parallelism": parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1,
        "KV transfer and offloading": config.kv_transfer_config or cache.kv_offloading_size,
        "weight transfer": config.weight_transfer_config,
        "pooling other than embeddings": model.convert_type not in ("none", "embed"),
        "--quantization (see `atb serve --quantize`)": model.quantization,
        "--kv-cache-dtype (the cache takes --dtype)": cache.cache_dtype != "auto",
        "--gpu-memory-utilization on CPU (see --kv-cache-memory-bytes)": on_cpu and cache.gpu_memory_utilization,
        "--enable-lora on an accelerator": config.lora_config and not on_cpu,
        "--enable-sleep-mode": model.enable_sleep_mode,
        "--enable-prompt-embeds": model.enable_prompt_embeds,
        "--load-format other than safetensors": config.load_config.load_format not in ("auto", "safetensors"),
        "--model-impl": model.model_impl not in ("auto", "vllm"),
    }
    if refused := [feature for feature, value in asked.items() if value]:
        raise AtbError(f"the atb plug-in does not support {', '.join(refused)}")


def _notice_adapter(config: Any) -> None:
    """vLLM serves a checkpoint without the adapter beside it. Which adapters it does serve, only its server knows."""
    from vllm.transformers_utils.repo_utils import file_or_path_exists

    model = config.model_config
    if file_or_path_exists(model.model, ADAPTER_CONFIG, model.revision):
        advice = f"{model.model}: has a LoRA adapter, which is served only by --enable-lora --lora-modules NAME=FOLDER"
        if not config.lora_config:
            raise AtbError(advice)
        warnings.warn(advice, stacklevel=2)
