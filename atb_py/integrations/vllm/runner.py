"""vLLM's runner for CPUs without Triton, with our adapters, and with n-gram speculation, which it lacks.

vLLM's sampler draws at each drafted position, as if the draft before it were true. A draw depends on the seed and the
position alone. So keeping the draws up to the first that differs from the draft gives the tokens of plain decoding.
"""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from vllm.v1.outputs import DraftTokenIds
from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner

from atb_py.integrations.vllm.adapters import Adapters
from atb_py.models.generation.lookup import look_up, spell


class AtbRunner(StandaloneCPUModelRunner):
    def __init__(self, vllm_config: Any, device: torch.device) -> None:
        super().__init__(vllm_config, device)
        self._speculation = vllm_config.speculative_config
        self._sampled: list[str] = []  # the requests that the last step gave a token

    def load_lora_model(self, model: Any, *_: object) -> Any:
        self.lora_manager = Adapters(model)
        return model

    def maybe_dummy_run_with_lora(self, *_: object, **__: object) -> AbstractContextManager[None]:
        return nullcontext()

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        if self._speculation:
            self.structured_outputs_worker.mask_stride = 1 + self._speculation.num_speculative_tokens

    def prepare_inputs(self, scheduler_output: Any, batch_req_state: Any) -> Any:
        """Feeds the drafts, and asks for the logits of each."""
        batch = super().prepare_inputs(scheduler_output, batch_req_state)
        if not (scheduled := scheduler_output.scheduled_spec_decode_tokens):
            return batch
        drafts, ends = [scheduled.get(name, []) for name in batch.req_ids], batch.query_start_loc_np[1:]
        ids = batch.input_ids.numpy()
        for draft, end in zip(drafts, ends, strict=True):
            ids[end - len(draft) - 1 : end] = [ids[end - 1], *draft]  # the last sampled token was put at the end
        counts = np.array([1 + len(draft) for draft in drafts])
        firsts = np.concatenate([[0], counts.cumsum()]).astype(np.int32)
        within = np.arange(firsts[-1]) - firsts[:-1].repeat(counts)
        return replace(
            batch,
            expanded_idx_mapping=torch.from_numpy(batch.idx_mapping_np.repeat(counts)),
            expanded_local_pos=torch.from_numpy(within.astype(np.int32)),
            logits_indices=torch.from_numpy((ends - counts).repeat(counts) + within),
            cu_num_logits=torch.from_numpy(firsts),
            cu_num_logits_np=firsts,
        )

    def sample(self, hidden_states: torch.Tensor, input_batch: Any, grammar_output: Any) -> tuple[Any, Any, Any]:
        output, sampled, rejected = super().sample(hidden_states, input_batch, grammar_output)
        if self._speculation:
            self._sampled = [name for name, count in zip(input_batch.req_ids, sampled.tolist(), strict=True) if count]
        if len(input_batch.logits_indices) > input_batch.num_reqs:
            output.sampled_token_ids = _verify(input_batch, output.sampled_token_ids, sampled, rejected)
        return output, sampled, rejected

    def take_draft_token_ids(self) -> Any:
        names, self._sampled = self._sampled, []
        return DraftTokenIds(names, [self._draft(self.req_states.req_id_to_index[name]) for name in names])

    def _draft(self, row: int) -> list[int]:
        options, states = self._speculation, self.req_states
        tokens = states.all_token_ids.numpy()[row, : int(states.total_len[row])]
        room = min(int(states.max_seq_len[row]), self.max_model_len) - len(tokens) - 1
        lengths = range(options.prompt_lookup_max, options.prompt_lookup_min - 1, -1)
        _, following = look_up(spell(tokens), lengths)
        return [
            int(token) for token in tokens[following : following + max(min(options.num_speculative_tokens, room), 0)]
        ]


def _verify(batch: Any, drawn: torch.Tensor, sampled: torch.Tensor, rejected: torch.Tensor) -> torch.Tensor:
    """Gives each request's tokens in a row, and moves the drafts that were right from `rejected` to `sampled`."""
    fed, firsts = batch.input_ids[batch.logits_indices].numpy(), batch.cu_num_logits_np
    draws, tokens = drawn.numpy()[:, 0], np.full((batch.num_reqs, np.diff(firsts).max()), -1)
    for i, (first, end) in enumerate(pairwise(firsts)):
        right = int(np.cumprod(draws[first : end - 1] == fed[first + 1 : end]).sum())
        tokens[i, : right + 1] = draws[first : first + right + 1]
        sampled[i] += right
        rejected[i] -= right
    return torch.from_numpy(tokens)
