"""Lays runs of tokens out as the tensors of one step."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from atb_py.models.families.step import Batch
from atb_py.models.generation.chain import BLOCK_SIZE, Chain, Row, Table, blocks_for
from atb_py.models.generation.layout import Layout
from atb_py.ops.sampling.choose import Draw
from atb_py.tiling.base.platform import power_of_two

_MIN_TABLE_WIDTH = 8

# The fields of a Batch, and then whatever else the model's step takes, by name.
Columns = dict[str, Tensor]


class Run(NamedTuple):
    """Tokens that follow one another. A step gives the logits after the last."""

    chain: Chain
    start: int
    tokens: list[int]
    draw: Draw | None = None  # for a device to choose the next token by

    @classmethod
    def next_of(cls, chain: Chain, most: int) -> Self:
        return cls(chain, chain.cached, chain.tokens[chain.cached : chain.cached + most])

    @classmethod
    def example(cls, layout: Layout, tokens: list[int], cached: int = 0) -> Self:
        """Over the first blocks and the first row of the memory."""
        *paged, rows = layout.unit_bytes
        tables = [Table(list(range(blocks_for(cached + len(tokens))))) for size in paged if size]
        return cls(Chain([], tables=tables, row=Row(0) if rows else None), cached, tokens)

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


def columns_of(runs: Sequence[Run], *, scaled: bool) -> Columns:
    """A layer writes every K and V before it attends, so a run may go on from another, unless the model has states."""
    positions, chain = [p for run in runs for p in range(run.start, run.end)], runs[0].chain
    columns: dict[str, Sequence[object]] = {
        "token_ids": [token for run in runs for token in run.tokens],
        "positions": positions,
        "query_start_loc": list(accumulate((len(run.tokens) for run in runs), initial=0)),
        "seq_lens": [run.end for run in runs],
    }
    if chain.tables:
        columns["block_table"], columns["slots"] = _places(runs, 0)
    else:
        columns["block_table"], columns["slots"] = [[0]] * len(runs), [-1] * len(positions)
    if len(chain.tables) > 1:
        columns["window_table"], columns["window_slots"] = _places(runs, 1)
    if chain.row:
        columns["state_ids"] = [run.chain.row and run.chain.row.index for run in runs]
    if scaled:
        columns["rope_lengths"] = [max(run.chain.scaled_for, p + 1) for run in runs for p in range(run.start, run.end)]
    return {name: torch.from_numpy(np.array(column, np.int32)) for name, column in columns.items()}


def _places(runs: Sequence[Run], table: int) -> tuple[list[list[int]], list[int]]:
    # Widths are powers of two, so that a growing sequence seldom needs a new plan.
    width = max(power_of_two(blocks_for(max(run.end for run in runs))), _MIN_TABLE_WIDTH)
    rows, slots = [], []
    for run in runs:
        blocks = run.chain.tables[table].blocks
        rows.append(blocks[:width] + [0] * (width - len(blocks)))
        slots += [blocks[p // BLOCK_SIZE] * BLOCK_SIZE + p % BLOCK_SIZE for p in range(run.start, run.end)]
    return rows, slots


def split(columns: Columns) -> tuple[Batch, Columns]:
    """A step's first argument, and those that go by name."""
    extras = dict(columns)
    return Batch(*map(extras.pop, Batch._fields)), extras
