"""What a tiling knows of the hardware, and the arithmetic of dividing work over it."""

from dataclasses import dataclass
from typing import Literal

from atb_py.tiling.processors import PROCESSORS, Processor

# Waking a core costs about as much as this many element operations.
_MIN_BLOCK_WORK = 16384
# Blocks are claimed as cores come free, so a few per core even out their speeds.
_BLOCKS_PER_CORE = 4


@dataclass(frozen=True)
class Platform:
    """What a tiling knows of the device: its kind, its cores and their local memory.

    >>> Platform("cpu", cores=2, local_bytes=1 << 20).share(items=1000, item_work=1000)
    500
    """

    kind: Literal["cpu", "cuda", "npu"]
    cores: int
    local_bytes: int  # the fast memory that one core has to itself: L2, shared memory or unified buffer
    cube_cores: int = 0  # Ascend's, for matrix products; `cores` counts its vector cores
    processor: Processor = PROCESSORS[0]  # on a CPU

    def blocks(self, items: int, item_work: int) -> int:
        """How many blocks `items` are worth, when each costs `item_work` element operations."""
        affordable = items * item_work // _MIN_BLOCK_WORK
        rounds = min(affordable // (16 * self.cores), _BLOCKS_PER_CORE)
        return rounds * self.cores or min(affordable, self.cores) or 1

    def share(self, items: int, item_work: int, *, multiple: int = 1) -> int:
        """How many of them one block takes."""
        return round_up(max(ceil_div(items, self.blocks(items, item_work)), 1), multiple)


def ceil_div(value: int, divisor: int) -> int:
    """The quotient, rounded up.

    >>> ceil_div(10, 4)
    3
    """
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    """To the next multiple, unless it is one.

    >>> round_up(10, 4)
    12
    """
    return ceil_div(value, multiple) * multiple


def power_of_two(least: int) -> int:
    """The smallest one that is at least so large.

    >>> power_of_two(96)
    128
    """
    return 1 << max(least - 1, 0).bit_length()


def even_pieces(total: int, limit: int, *, multiple: int = 1) -> int:
    """The size of the fewest near-equal pieces of `total` that stay within `limit`."""
    total = max(total, 1)
    return round_up(ceil_div(total, ceil_div(total, max(limit, 1))), multiple)
