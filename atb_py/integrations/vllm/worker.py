"""vLLM's CPU worker, with the functions that it expects of a compiled library filled in."""

import os
from typing import Any

import torch
from vllm import _cpu_ops
from vllm.v1.worker.cpu_worker import CPUWorker

from atb_py.integrations.vllm import sampling, steps
from atb_py.integrations.vllm.runner import AtbRunner

_CPU_OPS = (
    steps.gather_block_table,
    steps.compute_slot_mapping,
    steps.prepare_prefill_inputs,
    steps.prepare_pos_seq_lens,
    steps.get_prompt_logprobs_token_ids,
    steps.combine_sampled_and_draft_tokens,
    steps.post_update,
    sampling.gumbel_sample,
    sampling.apply_logit_bias,
)


class AtbWorker(CPUWorker):
    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        _fill_in()
        # The sampler's few compiled functions would need a C++ compiler, and stall the requests that first use them.
        torch.compiler.set_stance("force_eager")
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(torch.get_num_threads() // vllm_config.parallel_config.local_world_size, 1))
        super().__init__(vllm_config, *args, **kwargs)

    def init_device(self) -> None:
        super().init_device()
        self.model_runner = AtbRunner(self.vllm_config, self.device)

    def compile_or_warm_up_model(self) -> Any:
        """Planning packs the weights, which the first request should not wait for."""
        _, hidden = self.model_runner._dummy_run(1)
        if not self.model_runner.is_pooling_model:
            with torch.inference_mode():
                self.model_runner.model.compute_logits(hidden)
        return super().compile_or_warm_up_model()


def _fill_in() -> None:
    from vllm.v1.worker.cpu import sampler

    torch.ops._C.init_cpu_memory_env = lambda nodes: None  # type: ignore[attr-defined]
    for function in _CPU_OPS:
        setattr(_cpu_ops, f"{function.__name__}_cpu", _on_arrays(function))
    # vLLM's own sorts the whole vocabulary for each token, or on Arm needs the compiled library.
    sampler.apply_top_k_top_p = _on_arrays(sampling.apply_top_k_top_p)


def _on_arrays(function: Any) -> Any:
    """These functions touch a few values each, which NumPy does several times faster than torch."""

    def on_tensors(*args: Any, **kwargs: Any) -> torch.Tensor | None:
        result = function(*(x.numpy() if isinstance(x, torch.Tensor) else x for x in args), **kwargs)
        return None if result is None else torch.from_numpy(result)

    return on_tensors
