"""target[o, indices[o, i]] gains alpha * updates[o, i], or becomes the last such update. A bad index is skipped."""

import triton
import triton.language as tl
from atb_py.kernels.triton.common.kernel import Kernel, offsets
from atb_py.kernels.triton.common.tiles import at, blocks, column_span, fetch, finish_blocks, index, row_span, size
from atb_py.tiling.movement.scatter import ScatterTiling

T = offsets(ScatterTiling, "target indices updates alpha valid owners")


@triton.jit
def _updates(indices, valid, t, tile, ROWS: tl.constexpr):
    """A tile's o and i, its rows of the target, and which of them exist."""
    count = size(t, T.indices, 1)
    items, inside = row_span(tile * ROWS, size(t, T.indices, 0) * count, ROWS)
    o, i = items // count, items % count
    if valid is not None:
        inside &= i < index(valid, t, T.valid, 0)
    rows = fetch(at(indices, t, T.indices, 1, o, i), inside).to(tl.int64)
    return o, i, rows, inside & (rows >= 0) & (rows < size(t, T.target, 1))


@triton.jit
def scatter(target, indices, updates, alpha, valid, t, ROWS: tl.constexpr, COLUMNS: tl.constexpr, ALIGN: tl.constexpr):
    inner = size(t, T.updates, 2, ALIGN)
    across = tl.cdiv(inner, COLUMNS)
    for block in range(tl.program_id(0), blocks(t), tl.num_programs(0)):
        o, i, rows, exist = _updates(indices, valid, t, block // across, ROWS)
        columns, in_columns = column_span(block % across * COLUMNS, inner, COLUMNS)
        terms = fetch(at(updates, t, T.updates, ALIGN, o, i) + columns, exist & in_columns).to(target.dtype.element_ty)
        if alpha is not None:
            terms *= tl.load(alpha).to(tl.float32)
        tl.atomic_add(at(target, t, T.target, ALIGN, o, rows) + columns, terms, exist & in_columns, sem="relaxed")


@triton.jit
def claim_rows(indices, valid, owners, t, ROWS: tl.constexpr):
    for block in range(tl.program_id(0), blocks(t), tl.num_programs(0)):
        o, i, rows, exist = _updates(indices, valid, t, block, ROWS)
        tl.atomic_max(at(owners, t, T.owners, 1, o, rows), i, exist, sem="relaxed")


@triton.jit
def store_claimed(
    target, indices, updates, valid, owners, t, ROWS: tl.constexpr, COLUMNS: tl.constexpr, ALIGN: tl.constexpr
):
    if owners is not None:
        inner = size(t, T.updates, 2, ALIGN)
        across = tl.cdiv(inner, COLUMNS)
        for block in range(tl.program_id(0), finish_blocks(t), tl.num_programs(0)):
            o, i, rows, exist = _updates(indices, valid, t, block // across, ROWS)
            columns, in_columns = column_span(block % across * COLUMNS, inner, COLUMNS)
            inside = exist & (fetch(at(owners, t, T.owners, 1, o, rows), exist) == i) & in_columns
            values = fetch(at(updates, t, T.updates, ALIGN, o, i) + columns, inside)
            tl.store(at(target, t, T.target, ALIGN, o, rows) + columns, values, inside)


KERNEL = Kernel(T, lambda t: claim_rows if t.owners else scatter, finish=store_claimed)
