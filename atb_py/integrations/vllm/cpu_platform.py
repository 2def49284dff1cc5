"""vLLM's CPU platform without its compiled kernels."""

import os
from typing import Any

from vllm.platforms.cpu import CpuPlatform

from atb_py.errors import expect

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
            model = vllm_config.model_config
            expect(hasattr(model, "atb"), "architecture", "a causal language model of transformers", model.architecture)
        vllm_config.parallel_config.worker_cls = f"{__package__}.worker.AtbWorker"
        vllm_config.compilation_config.mode = CompilationMode.NONE
        vllm_config.kernel_config.enable_jit_warmup = False
        vllm_config.scheduler_config.async_scheduling = False
        if vllm_config.cache_config.kv_cache_memory_bytes is None:
            vllm_config.cache_config.kv_cache_memory_bytes = _kv_cache_bytes()


def _kv_cache_bytes() -> int:
    space = os.environ.get("VLLM_CPU_KVCACHE_SPACE") or str(_KV_CACHE_GIB)
    expect(space.isdecimal() and int(space), "VLLM_CPU_KVCACHE_SPACE", "a whole number of GiB above 0", repr(space))
    return int(space) << 30
