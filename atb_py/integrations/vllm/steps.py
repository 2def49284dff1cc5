"""The bookkeeping around a step that vLLM's CPU runner leaves to C++, with vLLM's names and argument order.

`requests` gives, for each sequence of the batch, its row in the runner's tables. `starts` is query_start_loc.
Drafts are put in by the runner, after these have laid out a step as if it had none.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.integer[Any]]


def _owners(requests: Ints, starts: Ints) -> Ints:
    """Each token's request."""
    return requests.repeat(starts[1:] - starts[:-1])


def _positions(requests: Ints, starts: Ints, computed: Ints) -> Ints:
    """Each token's place in its sequence."""
    positions: Ints = np.arange(starts[-1]) + _owners(computed[requests] - starts[:-1], starts)
    return positions


def gather_block_table(tables: Ints, out: Ints, requests: Ints, block_counts: Ints, _padded: int) -> None:
    """A row may go on with the blocks of an earlier request, which the sequence's length keeps from being read."""
    width = block_counts[requests].max()
    out[: len(requests), :width] = tables[requests, :width]


def compute_slot_mapping(
    tables: Ints, slots: Ints, requests: Ints, starts: Ints, positions: Ints, block_size: int, *_: object
) -> None:
    blocks, offsets = np.divmod(positions[: starts[-1]], block_size)
    slots[: starts[-1]] = tables[_owners(requests, starts), blocks].astype(np.int64) * block_size + offsets


def prepare_prefill_inputs(
    input_ids: Ints, _next: Ints, requests: Ints, starts: Ints, tokens: Ints, _prefill_lengths: Ints, computed: Ints
) -> None:
    input_ids[: starts[-1]] = tokens[_owners(requests, starts), _positions(requests, starts, computed)]


def prepare_pos_seq_lens(requests: Ints, starts: Ints, computed: Ints, positions: Ints, seq_lens: Ints) -> None:
    positions[: starts[-1]] = _positions(requests, starts, computed)
    seq_lens[: len(requests)] = computed[requests] + starts[1:] - starts[:-1]


def get_prompt_logprobs_token_ids(_count: int, starts: Ints, requests: Ints, computed: Ints, tokens: Ints) -> Ints:
    """The token after each. vLLM drops the one after a prompt's last, which may lie past the table."""
    following = np.minimum(_positions(requests, starts, computed) + 1, tokens.shape[1] - 1)
    return np.asarray(tokens[_owners(requests, starts), following], np.int64)


def combine_sampled_and_draft_tokens(
    input_ids: Ints, requests: Ints, last_sampled: Ints, starts: Ints, seq_lens: Ints, prefill_lengths: Ints, *_: object
) -> Ints:
    """Feeds decoding sequences their last token, and gives the rows whose logits are needed."""
    last_rows = starts[1:].astype(np.int64) - 1
    decoding = seq_lens > prefill_lengths[requests]
    input_ids[last_rows[decoding]] = last_sampled[requests[decoding], 0]
    return last_rows


def post_update(
    requests: Ints,
    computed: Ints,
    last_sampled: Ints,
    counts: Ints | None,
    sampled: Ints,
    sampled_counts: Ints,
    rejected: Ints,
    starts: Ints,
    tokens: Ints,
    lengths: Ints,
) -> None:
    computed[requests] += starts[1:] - starts[:-1] - rejected
    for column in range(sampled.shape[1]):
        grown, new = requests[sampled_counts > column], sampled[sampled_counts > column, column]
        last_sampled[grown, 0] = new
        tokens[grown, lengths[grown]] = new
        lengths[grown] += 1
        if counts is not None:
            counts[grown, new] += 1
