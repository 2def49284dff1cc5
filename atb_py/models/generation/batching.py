"""Lays runs of tokens out as the batch of one step."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch

from atb_py.models.families.step import Batch
from atb_py.models.generation.kv_pool import BLOCK_SIZE, Chain, blocks_for
from atb_py.tiling.base.platform import power_of_two

STEP_TOKENS = 512  # bounds the arena; more would be no faster

_MIN_TABLE_WIDTH = 8


class Run(NamedTuple):
    """Tokens that follow one another. A step gives the logits after the last."""

    blocks: list[int]
    start: int
    tokens: list[int]

    @classmethod
    def next_of(cls, chain: Chain, most: int) -> "Run":
        return cls(chain.blocks, chain.cached, chain.tokens[chain.cached : chain.cached + most])

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


def batch_of(runs: Sequence[Run], device: torch.device | None = None) -> Batch:
    """A layer writes every K and V before it attends, so a run may go on from another in the same batch."""
    lengths = [run.end for run in runs]
    places = [(run.blocks, p) for run, end in zip(runs, lengths, strict=True) for p in range(run.start, end)]
    # Widths are powers of two, so that a growing sequence seldom needs a new plan.
    width = max(power_of_two(blocks_for(max(lengths))), _MIN_TABLE_WIDTH)
    columns = (
        [token for run in runs for token in run.tokens],
        [p for _, p in places],
        list(accumulate((len(run.tokens) for run in runs), initial=0)),
        lengths,
        [run.blocks[:width] + [0] * (width - len(run.blocks)) for run in runs],
        [blocks[p // BLOCK_SIZE] * BLOCK_SIZE + p % BLOCK_SIZE for blocks, p in places],
    )
    tensors = (torch.from_numpy(np.array(column, np.int32)) for column in columns)
    return Batch(*(tensor.to(device) for tensor in tensors) if device else tensors)
