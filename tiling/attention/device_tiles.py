"""The shapes of attention's tiles on CUDA and Ascend."""

from typing import NamedTuple

from atb_py.tiling.base.platform import Platform, power_of_two

_MIN_SIDE = 16  # of an operand of a tensor core or a cube

_MAX_ROWS, _MAX_KEYS = 128, 64
_THREAD_SUMS = 80  # in registers: a tile's weighted values, and its scores
_THREAD_BYTES = 160  # of a step's keys and values, as the address of each 16 takes two registers


class HeadParts(NamedTuple):
    """A head as two powers of two, which spares a width such as 576 most of its padding."""

    columns: int
    rest: int  # 0 if the first holds it all


class DeviceTile(NamedTuple):
    rows: int  # tokens times heads
    keys: int
    warps: int = 4
    stages: int = 2  # of keys and values on their way to shared memory


def side(size: int) -> int:
    return max(power_of_two(size), _MIN_SIDE)


def head_parts(width: int, rope_width: int) -> HeadParts:
    whole = side(width)
    if rope_width:
        return HeadParts(whole, side(rope_width))
    rest = side(width - whole // 2)
    return HeadParts(whole // 2, rest) if rest < whole // 2 else HeadParts(whole, 0)


def cuda_tile(platform: Platform, columns: int, key_bytes: int, group: int | None) -> DeviceTile:
    """For 16 bits. `columns` are a row's sums, and `key_bytes` those of a key and its value.

    Prefill takes as many rows as its registers hold sums for. Decode, whose rows are one `group` of heads, waits for
    memory: it takes deeper stages, and a smaller block, so that several share an SM.
    """
    if group is None:
        warps, stages, rows = 8, 2, _MAX_ROWS
    else:
        warps, stages, rows = 4 if columns <= 256 else 8, 3, min(side(group), _MAX_ROWS // 2)
    sums = _THREAD_SUMS * 32 * warps
    rows = _within(sums // (columns + _MIN_SIDE), rows)
    room = min(_THREAD_BYTES * 32 * warps, (platform.local_bytes - rows * key_bytes // 2) // (stages + 1))
    return DeviceTile(rows, _within(min(room // key_bytes, sums // rows - columns), _MAX_KEYS), warps, stages)


def cuda_float32_tile(columns: int) -> DeviceTile:
    """Without tensor cores, a product's operands pass through registers too."""
    length = _within(2048 // columns, 32)
    return DeviceTile(length, length, warps=8, stages=1)


def ascend_tile(platform: Platform, columns: int) -> DeviceTile:
    return DeviceTile(_MIN_SIDE, _within(platform.local_bytes // (48 * columns), _MAX_KEYS))


def _within(room: int, most: int) -> int:
    """The largest side that both allow."""
    return max(min(power_of_two(room + 1) // 2, most), _MIN_SIDE)
