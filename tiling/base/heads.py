"""What is done to one head of a query or key: its norm and its rotation."""

from dataclasses import dataclass
from enum import IntEnum


class NormKind(IntEnum):
    """What a norm divides by: nothing, the standard deviation, the root mean square, or the length.

    >>> statistics(NormKind.L2, tensor([3.0, 4.0]), eps=0)[1]
    tensor([0.2000])
    """

    NONE = 0
    LAYER = 1
    RMS = 2
    L2 = 3


@dataclass(frozen=True)
class HeadNorm:
    """A tiling's field that says how heads are normed: each on its own, or across all those of a token.

    >>> flux = HeadNorm(NormKind.RMS, across_heads=False, eps=1e-6)
    """

    kind: NormKind = NormKind.NONE
    across_heads: bool = False
    eps: float = 0.0
