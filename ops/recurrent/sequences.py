"""How a recurrent op finds each sequence's tokens and its state."""

from collections.abc import Iterator

from torch import Tensor

from atb_py.ops.base import checks as check
from atb_py.tiling.base.spec import DType, TensorSpec

SEQUENCE_INPUTS = ("query_start_loc", "seq_lens", "state_ids")


def check_sequences(
    state: TensorSpec, query_start_loc: TensorSpec, seq_lens: TensorSpec, state_ids: TensorSpec, *kept: int
) -> None:
    """`kept` is the shape of one sequence's state."""
    check.dtypes([DType.FLOAT32], state=state)
    check.shape("state", state, "rows", *kept)
    check.indices(query_start_loc=query_start_loc, seq_lens=seq_lens, state_ids=state_ids)
    check.shape("seq_lens", seq_lens, "sequences")
    check.shape("state_ids", state_ids, *seq_lens.shape)
    check.shape("query_start_loc", query_start_loc, seq_lens.shape[0] + 1)


def sequences(
    state: Tensor, query_start_loc: Tensor, seq_lens: Tensor, state_ids: Tensor
) -> Iterator[tuple[range, Tensor]]:
    """For references: the new tokens of each sequence that has work, and its row, cleared if they are its first."""
    starts = query_start_loc.tolist()
    for first, end, length, row in zip(starts, starts[1:], seq_lens.tolist(), state_ids.tolist(), strict=False):
        if row >= 0 and end > first:
            yield range(first, end), state[row].zero_() if length == end - first else state[row]
