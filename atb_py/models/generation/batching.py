"""LLM's batch loop: gathers sequences into steps, and cuts long prompts into chunks."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np
import torch

from atb_py.errors import AtbError
from atb_py.models.decoder import Decoder
from atb_py.models.families.network import Batch
from atb_py.models.generation.kv_pool import BLOCK_SIZE, KVPool, blocks_for
from atb_py.models.generation.sampling import Sampling
from atb_py.models.generation.stepping import Stepper
from atb_py.models.peers import expect_in_step
from atb_py.tiling.base.platform import power_of_two

STEP_TOKENS = 512  # bounds the arena; more would be no faster
_STEP_SEQUENCES = 128
_MIN_TABLE_WIDTH = 8


@dataclass(eq=False)
class Request:
    tokens: list[int]  # the prompt, then what is generated
    limit: int  # of all tokens
    random: np.random.Generator = field(default_factory=np.random.default_rng)
    cached: int = 0  # tokens whose K and V are in the blocks
    blocks: list[int] = field(default_factory=list)


def batch_of(parts: Sequence[tuple[Request, int]], device: torch.device) -> Batch:
    """The batch of each request's next so many tokens."""
    places = [(request, p) for request, count in parts for p in range(request.cached, request.cached + count)]
    lengths = [request.cached + count for request, count in parts]
    # Widths are powers of two, so that a growing sequence seldom needs a new plan.
    width = max(power_of_two(blocks_for(max(lengths))), _MIN_TABLE_WIDTH)
    columns = (
        [request.tokens[p] for request, p in places],
        [p for _, p in places],
        list(accumulate((count for _, count in parts), initial=0)),
        lengths,
        [request.blocks[:width] + [0] * (width - len(request.blocks)) for request, _ in parts],
        [request.blocks[p // BLOCK_SIZE] * BLOCK_SIZE + p % BLOCK_SIZE for request, p in places],
    )
    return Batch(*(torch.from_numpy(np.array(column, np.int32)).to(device) for column in columns))


def batch_in_step(parts: Sequence[tuple[Request, int]], decoder: Decoder, device: torch.device) -> Batch:
    """The batch, once every rank is known to have the same."""
    if decoder._ranks.size > 1:
        work = [(request.cached, request.tokens[request.cached :][:count]) for request, count in parts]
        expect_in_step(decoder._ranks, decoder.device, work)
    return batch_of(parts, device)


def admit(request: Request, pool: KVPool, *, must: bool) -> bool:
    """Gives a request all the blocks that it may come to need, so that it never has to wait again."""
    request.blocks = pool.take(blocks_for(request.limit)) or []
    if must and not request.blocks:
        raise AtbError("the KV memory is held by other calls or open streams; end those, or raise kv_cache_bytes")
    return bool(request.blocks)


def generate(
    step: Stepper,
    pool: KVPool,
    requests: Sequence[Request],
    sampling: Sampling,
    end_tokens: frozenset[int],
) -> Iterator[int]:
    """Appends to the requests' tokens until all have ended, and yields each token as it comes."""
    waiting = deque(request for request in requests if len(request.tokens) < request.limit)
    running: list[Request] = []
    try:
        while waiting or running:
            while waiting and len(running) < _STEP_SEQUENCES and admit(waiting[0], pool, must=not running):
                running.append(waiting.popleft())
            parts = _share_step(running)
            logits = step(batch_in_step(parts, step.decoder, torch.device("cpu"))).numpy()
            for (request, count), row in zip(parts, logits, strict=True):
                request.cached += count
                if request.cached < len(request.tokens):
                    continue
                request.tokens.append(token := sampling.choose(row, request.random))
                if token in end_tokens or len(request.tokens) == request.limit:
                    running.remove(request)
                    pool.give_back(request.blocks)
                yield token
    finally:
        for request in requests:
            pool.give_back(request.blocks)


def _share_step(running: Sequence[Request]) -> list[tuple[Request, int]]:
    """The earliest requests go first, and so those that are decoding come before any prompt."""
    parts, room = [], STEP_TOKENS
    for request in running:
        if count := min(len(request.tokens) - request.cached, room):
            parts.append((request, count))
            room -= count
    return parts
