"""Norms, joins, rotates and transposes Q, K and V. A block takes one token of each stream."""

import triton
import triton.language as tl
from atb_py.extend.tiling import HeadNorm
from atb_py.extend.triton import (
    Kernel,
    at,
    column_span,
    offsets,
    read,
    real,
    rotate,
    row_span,
    size,
    whole_heads,
    write,
)
from atb_py.tiling.norm_rope_concat import NormRopeConcatTiling

T = offsets(
    NormRopeConcatTiling,
    "streams weights biases means rstds sin cos outputs norm encoder_norm rotary_chunk encoder_first",
)
NORM_FIELDS = offsets(HeadNorm, "eps")


@triton.jit
def _rstd(squares, count, eps, NORM: tl.constexpr):
    return 1 / tl.maximum(tl.sqrt(squares), eps) if NORM == "L2" else tl.rsqrt(squares / count.to(tl.float32) + eps)


@triton.jit
def _moment(
    x, t, b, s, mean, X: tl.constexpr, POWER: tl.constexpr,
    HEADS: tl.constexpr, COLUMNS: tl.constexpr, ALIGN: tl.constexpr
):  # fmt: skip
    """The sum of (x - mean)^POWER over all the heads of a token."""
    columns, in_columns = column_span(0, size(t, X, 3, ALIGN), COLUMNS)
    total = tl.zeros((HEADS, COLUMNS), tl.float32)
    for first in range(0, size(t, X, 2), HEADS):
        heads, in_heads = row_span(first, size(t, X, 2), HEADS)
        inside = in_heads & in_columns
        values = tl.where(inside, read(at(x, t, X, ALIGN, b, s, heads) + columns, inside) - mean, 0.0)
        total += values * values if POWER == 2 else values
    return tl.sum(tl.sum(total, 1), 0)


@triton.jit
def _stream(
    x, weight, bias, means, rstds, sin, cos, out, t, start, eps, X: tl.constexpr, OUT: tl.constexpr,
    NORM: tl.constexpr, ACROSS: tl.constexpr,
    HEADS: tl.constexpr, COLUMNS: tl.constexpr, ALIGN: tl.constexpr, CHUNK: tl.constexpr, GATHER: tl.constexpr,
):  # fmt: skip
    """Writes the tokens of x to the positions of out from `start` on."""
    length, count, width = size(t, X, 1), size(t, X, 2), size(t, X, 3, ALIGN)
    for token in range(tl.program_id(0), size(t, X, 0) * length, tl.num_programs(0)):
        b, s = token // length, token % length
        columns, in_columns = column_span(0, width, COLUMNS)
        if ACROSS:
            token_mean = 0.0
            if NORM == "LAYER":
                # Each mean is taken twice: the second takes out the rounding of the first.
                terms = (count * width).to(tl.float32)
                token_mean = _moment(x, t, b, s, 0.0, X, 1, HEADS, COLUMNS, ALIGN) / terms
                token_mean += _moment(x, t, b, s, token_mean, X, 1, HEADS, COLUMNS, ALIGN) / terms
            token_rstd = _rstd(_moment(x, t, b, s, token_mean, X, 2, HEADS, COLUMNS, ALIGN), count * width, eps, NORM)
            if means is not None:
                tl.store(means + token, token_mean)
                tl.store(rstds + token, token_rstd)
        if cos is not None:
            # Positions past the end of the tables are not rotated.
            rotary = size(t, T.cos, 1, ALIGN) * (start + s < size(t, T.cos, 0)).to(tl.int64)
            table_columns, rotated = column_span(0, rotary, COLUMNS)
            cosines = read(at(cos, t, T.cos, ALIGN, start + s) + table_columns, rotated)
            sines = read(at(sin, t, T.sin, ALIGN, start + s) + table_columns, rotated)

        for first in range(0, count, HEADS):
            heads, in_heads = row_span(first, count, HEADS)
            inside = in_heads & in_columns
            values = read(at(x, t, X, ALIGN, b, s, heads) + columns, inside)
            places, in_places = columns, in_columns
            if ACROSS:
                values = (values - token_mean) * token_rstd
                places, in_places = heads * width + columns, inside
            elif NORM != "NONE":
                if NORM == "LAYER":
                    mean = tl.sum(values, 1)[:, None] / width.to(tl.float32)
                    mean += tl.sum(tl.where(in_columns, values - mean, 0.0), 1)[:, None] / width.to(tl.float32)
                    values = tl.where(in_columns, values - mean, 0.0)
                rstd = _rstd(tl.sum(values * values, 1)[:, None], width, eps, NORM)
                values *= rstd
                if means is not None:
                    write(means + token * count + heads, mean, in_heads)
                    write(rstds + token * count + heads, rstd, in_heads)
            if weight is not None:
                values *= read(weight + places, in_places)
            if bias is not None:
                values += read(bias + places, in_places)
            if cos is not None:
                values = rotate(values, cosines, sines, rotary, CHUNK, GATHER)
            write(at(out, t, OUT, ALIGN, b, heads, start + s) + columns, values, inside)


@triton.jit
def _join(
    x, weight, bias, means, rstds, encoder, encoder_weight, encoder_bias, encoder_means, encoder_rstds,
    sin, cos, out, t, X: tl.constexpr, ENCODER: tl.constexpr, OUT: tl.constexpr,
    NORM: tl.constexpr, ACROSS: tl.constexpr, ENCODER_NORM: tl.constexpr, ENCODER_ACROSS: tl.constexpr,
    HEADS: tl.constexpr, COLUMNS: tl.constexpr, ALIGN: tl.constexpr, CHUNK: tl.constexpr, GATHER: tl.constexpr,
):  # fmt: skip
    encoder_first = tl.load(t + T.encoder_first)
    _stream(
        x, weight, bias, means, rstds, sin, cos, out, t,
        encoder_first * size(t, ENCODER, 1), real(t + T.norm, NORM_FIELDS.eps),
        X, OUT, NORM, ACROSS, HEADS, COLUMNS, ALIGN, CHUNK, GATHER,
    )  # fmt: skip
    if encoder is not None:
        _stream(
            encoder, encoder_weight, encoder_bias, encoder_means, encoder_rstds, sin, cos, out, t,
            (1 - encoder_first) * size(t, X, 1), real(t + T.encoder_norm, NORM_FIELDS.eps),
            ENCODER, OUT, ENCODER_NORM, ENCODER_ACROSS, HEADS, COLUMNS, ALIGN, CHUNK, GATHER,
        )  # fmt: skip


@triton.jit
def norm_rope_concat(
    streams_0, streams_1, streams_2, streams_3, streams_4, streams_5,
    weights_0, weights_1, weights_2, weights_3, biases_0, biases_1, biases_2, biases_3,
    means_0, means_1, means_2, means_3, rstds_0, rstds_1, rstds_2, rstds_3,
    sin, cos, outputs_0, outputs_1, outputs_2, t,
    NORM: tl.constexpr, ACROSS: tl.constexpr, ENCODER_NORM: tl.constexpr, ENCODER_ACROSS: tl.constexpr,
    HEADS: tl.constexpr, COLUMNS: tl.constexpr, ALIGN: tl.constexpr, CHUNK: tl.constexpr, GATHER: tl.constexpr,
):  # fmt: skip
    _join(
        streams_0, weights_0, biases_0, means_0, rstds_0, streams_3, weights_2, biases_2, means_2, rstds_2,
        sin, cos, outputs_0, t, T.streams_0, T.streams_3, T.outputs_0,
        NORM, ACROSS, ENCODER_NORM, ENCODER_ACROSS, HEADS, COLUMNS, ALIGN, CHUNK, GATHER,
    )  # fmt: skip
    _join(
        streams_1, weights_1, biases_1, means_1, rstds_1, streams_4, weights_3, biases_3, means_3, rstds_3,
        sin, cos, outputs_1, t, T.streams_1, T.streams_4, T.outputs_1,
        NORM, ACROSS, ENCODER_NORM, ENCODER_ACROSS, HEADS, COLUMNS, ALIGN, CHUNK, GATHER,
    )  # fmt: skip
    if outputs_2 is not None:
        _join(
            streams_2, None, None, None, None, streams_5, None, None, None, None,
            None, None, outputs_2, t, T.streams_2, T.streams_5, T.outputs_2,
            "NONE", False, "NONE", False, HEADS, COLUMNS, ALIGN, CHUNK, GATHER,
        )  # fmt: skip


KERNEL = Kernel(T, norm_rope_concat, lambda t: whole_heads(*t.streams, *t.outputs))
