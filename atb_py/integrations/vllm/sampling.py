"""The parts of vLLM's sampler that it leaves to C++, with vLLM's names and argument order.

A client's options can leave a row without a finite logit. That row gets its argmax: an error would stop the server.
"""

import numpy as np

from atb_py.integrations.vllm.steps import Ints
from atb_py.models.generation.sampling import Logits, Sampling


def gumbel_sample(
    logits: Logits, requests: Ints, temperatures: Logits, seeds: Ints, positions: Ints, *_: object
) -> Ints:
    """The distribution of vLLM's Gumbel trick, from one random number that depends on the seed and position alone.

    vLLM has already divided the logits by the temperature.
    """
    tokens: Ints = logits.argmax(1)
    for i in np.flatnonzero(temperatures[requests]):
        if np.isfinite(logits[i, tokens[i]]):
            random = np.random.default_rng([int(seeds[requests[i]]) % 2**64, int(positions[i])])
            tokens[i] = Sampling(temperature=1).choose(logits[i], random.random())
    return tokens


def apply_top_k_top_p(logits: Logits, top_k: Ints | None, top_p: Logits | None, **_: object) -> Logits:
    if top_k is None and top_p is None:
        return logits
    for i, row in enumerate(logits):
        rule = Sampling(
            top_k=None if top_k is None else int(top_k[i]), top_p=None if top_p is None else float(top_p[i])
        )
        if np.isfinite(peak := float(row.max())):
            _keep_only(row, rule.candidates(row, peak)[0])
    return logits


def apply_logit_bias(
    logits: Logits,
    requests: Ints,
    positions: Ints,
    allowed_counts: Ints,
    allowed: Ints,
    bias_counts: Ints,
    biased: Ints,
    biases: Logits,
    min_lengths: Ints,
    stop_counts: Ints,
    has_grammar: Ints,
    stops: Ints,
    *_: object,
) -> None:
    """allowed_token_ids, logit_bias and min_tokens."""
    for row, r, position in zip(logits, requests, positions, strict=True):
        if allowed_counts[r]:
            _keep_only(row, allowed[r, : allowed_counts[r]])
        row[biased[r, : bias_counts[r]]] += biases[r, : bias_counts[r]]
        if position + 1 < min_lengths[r]:
            ends = stops[r, : stop_counts[r]]
            before, row[ends] = row[ends], -np.inf
            if has_grammar[r] and row.max() == -np.inf:  # the grammar allows nothing but the end
                row[ends] = before


def _keep_only(row: Logits, ids: Ints) -> None:
    kept = row[ids]
    row.fill(-np.inf)
    row[ids] = kept
