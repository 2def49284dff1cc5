"""vLLM's CPU platform without its compiled kernels, and the features that we refuse at start-up."""

import os
import warnings
from typing import Any

from vllm.platforms.cpu import CpuPlatform

from atb_py.errors import AtbError, expect
from atb_py.integrations.vllm import ARCHITECTURES
from atb_py.models.checkpoints.files import ADAPTER_CONFIG

_KV_CACHE_GIB = 2  # vLLM's own default is nearly all of the machine's memory


class AtbPlatform(CpuPlatform):
    @classmethod
    def import_kernels(cls) -> None:
        """There are none to import."""

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return True

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: Any) -> None:
        """Any block size will do, so there is no need for the CPU backend's large one."""

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        from vllm.config import CompilationMode

        if vllm_config.model_config is not None:
            _refuse_unsupported(vllm_config)
            _notice_adapter(vllm_config)
        vllm_config.parallel_config.worker_cls = f"{__package__}.worker.AtbWorker"
        vllm_config.compilation_config.mode = CompilationMode.NONE
        vllm_config.kernel_config.enable_jit_warmup = False
        vllm_config.scheduler_config.async_scheduling = False
        vllm_config.load_config.load_format = "safetensors"
        if vllm_config.cache_config.kv_cache_memory_bytes is None:
            vllm_config.cache_config.kv_cache_memory_bytes = _kv_cache_bytes()


def _kv_cache_bytes() -> int:
    space = os.environ.get("VLLM_CPU_KVCACHE_SPACE") or str(_KV_CACHE_GIB)
    expect(space.isdecimal() and int(space), "VLLM_CPU_KVCACHE_SPACE", "a whole number of GiB above 0", repr(space))
    return int(space) << 30


def _refuse_unsupported(config: Any) -> None:
    speculation = config.speculative_config
    model, cache, parallel = config.model_config, config.cache_config, config.parallel_config
    expect(
        model.architecture in ARCHITECTURES, "architecture", f"one of {', '.join(ARCHITECTURES)}", model.architecture
    )
    asked = {
        "speculative decoding other than ngram": speculation
        and (speculation.custom_method or speculation.method) != "ngram",
        "speculative decoding with watermarks or sampling masks": speculation
        and (config.watermark_config or model.return_sampling_mask),
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "data parallelism": parallel.data_parallel_size > 1,
        "expert parallelism": parallel.enable_expert_parallel,
        "KV transfer and offloading": config.kv_transfer_config or cache.kv_offloading_size,
        "weight transfer": config.weight_transfer_config,
        "pooling other than embeddings": model.convert_type not in ("none", "embed"),
        "--quantization (see `atb serve --quantize`)": model.quantization,
        "--kv-cache-dtype (the cache takes --dtype)": cache.cache_dtype != "auto",
        "--gpu-memory-utilization (see --kv-cache-memory-bytes)": cache.gpu_memory_utilization,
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
