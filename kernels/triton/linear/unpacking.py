"""From a weight's codes to a tile of its values, in registers. A tile has a row for each of the weight's."""

import triton
import triton.language as tl
from atb_py.kernels.triton.common.kernel import offsets
from atb_py.kernels.triton.common.tiles import at, size
from atb_py.tiling.factors import Decoding, Factor, Factors
from atb_py.tiling.formats import PANEL
from atb_py.tiling.linear.coded_rows import CodedRowsTiling

T = offsets(CodedRowsTiling, "weight scales fine_scales mins fine_mins decoding")  # as in any tiling with WeightFields
_DECODING = offsets(Decoding, "factors shift table_low table_high")
_FACTORS = offsets(Factors, "scales fine_scales mins fine_mins")
_SPANS = tl.constexpr(T.decoding + _DECODING.factors + offsets(Factor, "span").span)
_PANEL = tl.constexpr(PANEL)


@triton.jit
def _stored(weight, t, matrix, rows, first, COUNT: tl.constexpr, ALIGN: tl.constexpr):
    places = first + tl.arange(0, COUNT)[None, :]
    inside = places < size(t, T.weight, 2, ALIGN).to(tl.int32)
    return tl.load(at(weight, t, T.weight, ALIGN, matrix, rows) + places, inside, other=0)


@triton.jit
def _from_panels(weight, t, matrix, rows, first, DEPTH: tl.constexpr, STEP: tl.constexpr):
    """As an adapter lies on any device. The tensor has a row for each panel."""
    places = first + tl.arange(0, DEPTH)[None, :]
    within = (places // STEP * _PANEL + rows % _PANEL) * STEP + places % STEP
    inside = places * _PANEL < size(t, T.weight, 2).to(tl.int32)
    return tl.load(at(weight, t, T.weight, 1, matrix, rows // _PANEL) + within, inside, other=0)


@triton.jit
def _as_floats(integers, shift):
    """Added to 1.5 * 2^23, a small integer is the low bits of a float. Converting it takes several times as long."""
    return (integers + 0x4B400000).to(tl.float32, bitcast=True) - (12582912.0 - shift)


@triton.jit
def _looked_up(codes, t):
    low, high = tl.load(t + T.decoding + _DECODING.table_low), tl.load(t + T.decoding + _DECODING.table_high)
    first = tl.where(codes < 4, low.to(tl.int32), (low >> 32).to(tl.int32))
    second = tl.where(codes < 12, high.to(tl.int32), (high >> 32).to(tl.int32))
    return tl.where(codes < 8, first, second) << (24 - (codes & 3) * 8) >> 24


@triton.jit
def _e4m3(codes):
    """Its bits, laid into those of fp32, are a value 2^120 times smaller."""
    small = ((codes & 0x7F) << 20 | codes >> 7 << 31).to(tl.float32, bitcast=True)
    return tl.where(codes & 0x7F == 0x7F, float("nan"), small * 1.329227995784916e36)


@triton.jit
def numbers(
    weight, t, matrix, rows, first, DEPTH: tl.constexpr, KIND: tl.constexpr, STEP: tl.constexpr, ALIGN: tl.constexpr
):
    """DEPTH values from `first` on, or what their codes stand for. Those past the end are finite, and meet zeros."""
    shift = tl.load(t + T.decoding + _DECODING.shift).to(tl.float32)
    if KIND == "panels":
        tile = _from_panels(weight, t, matrix, rows, first, DEPTH, STEP)
    elif KIND == "floats":
        tile = _stored(weight, t, matrix, rows, first, DEPTH, ALIGN)
    elif KIND == "bytes" or KIND == "e4m3":
        codes = _stored(weight, t, matrix, rows, first, DEPTH, ALIGN).to(tl.int32)
        tile = _as_floats(codes, shift) if KIND == "bytes" else _e4m3(codes)
    else:
        pairs = _stored(weight, t, matrix, rows, first // 2, DEPTH // 2, ALIGN).to(tl.int32)
        codes = tl.interleave(pairs & 15, pairs >> 4 & 15)
        tile = _as_floats(codes, shift - 8) if KIND == "nibbles" else _as_floats(_looked_up(codes, t), 0.0)
    return tile


@triton.jit
def _factor(
    factors, t, TENSOR: tl.constexpr, FACTOR: tl.constexpr, rows, spans, SPAN: tl.constexpr, ALIGN: tl.constexpr
):
    """[rows, spans, 1]. With ALIGN, each span has a factor of its own, and so they can be fetched ahead as vectors."""
    if ALIGN:
        inside = spans < size(t, TENSOR, 1, ALIGN).to(tl.int32)
        found = tl.load(at(factors, t, TENSOR, ALIGN, rows) + spans, inside, other=0)
    else:
        places = spans * SPAN // tl.load(t + _SPANS + FACTOR).to(tl.int32)
        found = tl.load(at(factors, t, TENSOR, 1, rows) + tl.minimum(places, size(t, TENSOR, 1).to(tl.int32) - 1))
    return found.to(tl.float32)[:, :, None]


@triton.jit
def scaled(tile, scales, fine_scales, mins, fine_mins, t, rows, first, SPAN: tl.constexpr, ALIGN: tl.constexpr):
    """The values, from the numbers. No factor changes within SPAN of them."""
    count: tl.constexpr = tile.shape[1] // SPAN
    spans = first // tile.shape[1] * count + tl.arange(0, count)[None, :]
    scale = _factor(scales, t, T.scales, _FACTORS.scales, rows, spans, SPAN, ALIGN)
    if fine_scales is not None:
        scale *= _factor(fine_scales, t, T.fine_scales, _FACTORS.fine_scales, rows, spans, SPAN, ALIGN)
    values = tl.reshape(tile, (tile.shape[0], count, SPAN)) * scale
    offset = scale if mins is None else _factor(mins, t, T.mins, _FACTORS.mins, rows, spans, SPAN, ALIGN)
    if fine_mins is not None:
        values -= offset * _factor(fine_mins, t, T.fine_mins, _FACTORS.fine_mins, rows, spans, SPAN, ALIGN)
    elif mins is not None:
        values -= offset
    return tl.reshape(values, (tile.shape[0], tile.shape[1]))
