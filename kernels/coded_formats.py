"""Which formats hold a file's codes without loss, on any device."""

import struct
from functools import partial
from typing import NamedTuple

from atb_py.kernels.coded import E4M3_NUMBERS, INT8_NUMBERS, Coding
from atb_py.tiling.factors import Decoding
from atb_py.tiling.formats import Format

_CONSECUTIVE = (Format.CODES2, Format.CODES3, Format.CODES4, Format.CODES5, Format.CODES6, Format.CODES8)


class Target(NamedTuple):
    format: Format
    decoding: Decoding
    flip: int = 0  # the bits to invert in each four codes


def targets(coding: Coding, depth: int) -> list[Target]:
    """Those that hold its codes, the smallest first."""
    numbers, bits = coding.codes.numbers, coding.codes.bits
    decoding = partial(Decoding, coding.factors, coding.factors.panel_bytes(depth))
    if numbers in (INT8_NUMBERS, E4M3_NUMBERS):
        return [Target(Format.CODES8 if numbers == INT8_NUMBERS else Format.FLOAT8, decoding())]
    lowest = int(numbers[0])
    if numbers == tuple(range(lowest, lowest + len(numbers))):
        return [
            Target(format, decoding(lowest + 2 ** (format.bits - 1)), 0x80808080 * (format.bits == 8))
            for format in _CONSECUTIVE
            if format.bits >= bits
        ]
    if bits == 4 and all(number in range(-128, 128) for number in numbers):
        format = Format.SMALL_TABLE4 if all(number in range(-16, 16) for number in numbers) else Format.TABLE4
        return [Target(format, decoding(0, *struct.unpack("<2q", struct.pack("16b", *map(int, numbers)))))]
    return []
