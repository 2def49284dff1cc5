"""What is done to one head of a query or key: its norm and its rotation."""

from dataclasses import dataclass
from enum import IntEnum


class NormKind(IntEnum):
    NONE = 0
    LAYER = 1
    RMS = 2
    L2 = 3


@dataclass(frozen=True)
class HeadNorm:
    kind: NormKind = NormKind.NONE
    across_heads: bool = False
    eps: float = 0.0
