"""GGUF's kinds of tensor: where a block keeps the bits of each code, and its factors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from atb_py.errors import AtbError
from atb_py.kernels.coded import INT8_NUMBERS, Coded, Codes, Coding
from atb_py.models.checkpoints import mxfp4
from atb_py.models.checkpoints.gguf.header import library
from atb_py.models.stored import Stored
from atb_py.tiling.base.spec import DType, Shape
from atb_py.tiling.factors import Factor, Factors

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_IQ4_NUMBERS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_EACH_BYTE = 0x01010101


class _Plane(NamedTuple):
    """Some bits of every code. Codes fill the low bits of `run` bytes, then their next bits, and so on."""

    start: int  # in bytes
    bits: int
    run: int

    def places(self, code: int) -> range:
        stretch, within = divmod(code, self.run * 8 // self.bits)
        shift, byte = divmod(within, self.run)
        first = (self.start + stretch * self.run + byte) * 8 + shift * self.bits
        return range(first, first + self.bits)


class _Field(NamedTuple):
    """A factor, and how it is taken from blocks: [..., block's bytes] -> [..., block's numbers]."""

    dtype: DType
    span: int
    take: Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class _Kind:
    block: int
    block_bytes: int
    planes: Sequence[_Plane]  # the lowest bits first
    numbers: Sequence[int]
    fields: Sequence[_Field | None]  # in the order of Factors

    @cached_property
    def coding(self) -> Coding:
        places = tuple(tuple(bit for plane in self.planes for bit in plane.places(k)) for k in range(self.block))
        factors = (Factor(field.dtype, field.span) if field else Factor() for field in self.fields)
        return Coding(Codes(places, self.block_bytes, tuple(self.numbers)), Factors(*factors))

    def coded(self, data: Tensor, depth: int) -> Coded:
        blocks = data.unflatten(-1, (-1, self.block_bytes))
        scales, *others = (field.take(blocks).flatten(-2) if field else None for field in self.fields)
        assert scales is not None
        return Coded(self.coding, depth, data, scales, *others)


def _half(start: int, span: int) -> _Field:
    return _Field(DType.FLOAT16, span, lambda blocks: blocks[..., start : start + 2].view(torch.float16))


def _negated(field: _Field) -> _Field:
    return field._replace(take=lambda blocks: -field.take(blocks))


def _bytes_of(words: Sequence[Tensor]) -> Tensor:
    """Small factors are put together four at a time, as torch is slow over short rows of bytes."""
    return torch.stack(list(words), -1).view(torch.uint8)


def _each(word: Tensor, shift: int, mask: int) -> Tensor:
    return word >> shift & mask * _EACH_BYTE


def _q2_k(shift: int) -> _Field:
    return _Field(
        DType.UINT8, 16, lambda blocks: _each(blocks[..., :16].view(torch.int32), shift, 15).view(torch.uint8)
    )


def _q3_k_scales(blocks: Tensor) -> Tensor:
    *low, high = blocks[..., 96:108].clone(memory_format=torch.contiguous_format).view(torch.int32).unbind(-1)
    words = [_each(low[i % 2], i // 2 * 4, 15) | _each(high, 2 * i, 3) << 4 for i in range(4)]
    return _bytes_of(words).view(torch.int8) - 32


def _six_bits(which: int) -> _Field:
    """The eight scales (0) or mins (1) of Q4_K and Q5_K. Four have a byte each, whose top bits are the others'."""

    def take(blocks: Tensor) -> Tensor:
        words = blocks.view(torch.int32)
        own = words[..., 1 + which].contiguous()
        return _bytes_of([_each(own, 0, 63), _each(words[..., 3], 4 * which, 15) | _each(own, 2, 48)])

    return _Field(DType.UINT8, 32, take)


def _iq4_xs_scales(blocks: Tensor) -> Tensor:
    high, low = blocks[..., :8].view(torch.int32).unbind(-1)
    scales = [(low >> 4 * i & 15 | (high >> 16 + 2 * i & 3) << 4).to(torch.int8) for i in range(8)]
    return torch.stack(scales, -1) - 32


_Q3_K_SCALES = _Field(DType.INT8, 16, _q3_k_scales)
_Q6_K_SCALES = _Field(DType.INT8, 16, lambda blocks: blocks[..., 192:208].view(torch.int8))
_IQ4_XS_SCALES = _Field(DType.INT8, 32, _iq4_xs_scales)
_MXFP4_SCALES = _Field(DType.BFLOAT16, 32, lambda blocks: mxfp4.halved_scales(blocks[..., :1]))
_SCALE = [_half(0, 32)]
_SCALE_AND_MIN = [_half(0, 32), None, _negated(_half(2, 32))]
_K_FACTORS = [_half(0, 256), _six_bits(0), _half(2, 256), _six_bits(1)]

KINDS = {
    "Q8_0": _Kind(32, 34, [_Plane(2, 8, 1)], INT8_NUMBERS, _SCALE),
    "Q4_0": _Kind(32, 18, [_Plane(2, 4, 16)], range(-8, 8), _SCALE),
    "Q4_1": _Kind(32, 20, [_Plane(4, 4, 16)], range(16), _SCALE_AND_MIN),
    "Q5_0": _Kind(32, 22, [_Plane(6, 4, 16), _Plane(2, 1, 1)], range(-16, 16), _SCALE),
    "Q5_1": _Kind(32, 24, [_Plane(8, 4, 16), _Plane(4, 1, 1)], range(32), _SCALE_AND_MIN),
    "Q2_K": _Kind(256, 84, [_Plane(16, 2, 32)], range(4), [_half(80, 256), _q2_k(0), _half(82, 256), _q2_k(4)]),
    "Q3_K": _Kind(256, 110, [_Plane(32, 2, 32), _Plane(0, 1, 32)], range(-4, 4), [_half(108, 256), _Q3_K_SCALES]),
    "Q4_K": _Kind(256, 144, [_Plane(16, 4, 32)], range(16), _K_FACTORS),
    "Q5_K": _Kind(256, 176, [_Plane(48, 4, 32), _Plane(16, 1, 32)], range(32), _K_FACTORS),
    "Q6_K": _Kind(256, 210, [_Plane(0, 4, 64), _Plane(128, 2, 32)], range(-32, 32), [_half(208, 256), _Q6_K_SCALES]),
    "IQ4_NL": _Kind(32, 18, [_Plane(2, 4, 16)], _IQ4_NUMBERS, _SCALE),
    "IQ4_XS": _Kind(256, 136, [_Plane(8, 4, 16)], _IQ4_NUMBERS, [_half(0, 256), _IQ4_XS_SCALES]),
    "MXFP4": _Kind(32, 17, [_Plane(1, 4, 16)], mxfp4.NUMBERS, [_MXFP4_SCALES]),
}


def stored_as(kind: str, shape: Shape, read_bytes: Callable[[], Tensor]) -> Stored:
    """`read_bytes` gives [..., a row's bytes]."""
    if dtype := _FLOATS.get(kind):
        return Stored(shape, dtype, lambda: read_bytes().view(dtype))
    if row := KINDS.get(kind):
        return Stored(shape, row.coding, lambda: row.coded(read_bytes(), shape[-1]).check(kind))
    _dequantized(kind, None)
    return Stored(shape, torch.float32, lambda: _dequantized(kind, read_bytes()), widened=f"{kind} has no packed form")


def _dequantized(kind: str, data: Tensor | None) -> Tensor:
    """By the gguf package. Without data, this tries a block of zeros, to learn whether it can."""
    gguf = library()
    number = gguf.GGMLQuantizationType[kind]
    data = torch.zeros(1, gguf.GGML_QUANT_SIZES[number][1], dtype=torch.uint8, device="cpu") if data is None else data
    try:
        return torch.from_numpy(gguf.quants.dequantize(data.numpy(), number))
    except NotImplementedError:
        raise AtbError(f"the kind {kind} is not supported") from None
