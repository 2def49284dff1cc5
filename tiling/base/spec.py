"""What is known of a tensor before its data exists."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

from atb_py.errors import AtbError

MAX_RANK = 8

Shape = tuple[int, ...]


class DType(IntEnum):
    """Element types, under torch's names.

    >>> DType.of(torch.bfloat16).itemsize
    2
    """

    NONE = 0  # marks an absent tensor in a tiling
    FLOAT32 = 1
    FLOAT16 = 2
    BFLOAT16 = 3
    INT8 = 4
    UINT8 = 5
    INT16 = 6
    INT32 = 7
    UINT32 = 8
    INT64 = 9
    BOOL = 10
    COMPLEX64 = 11
    UINT64 = 13  # only carries ATB's packed scales: no kernel computes with it
    FLOAT64 = 14  # only torch steps compute with it

    @classmethod
    def of(cls, dtype: object) -> "DType":
        """The member for a torch dtype or for its name."""
        name = str(dtype).removeprefix("torch.").upper()
        if name == "NONE" or name not in cls.__members__:
            known = ", ".join(str(known) for known in cls if known is not cls.NONE)
            raise AtbError(f"dtype: expected one of {known}, got {dtype}")
        return cls[name]

    @property
    def itemsize(self) -> int:
        return ITEMSIZES[self]

    def __str__(self) -> str:
        return self.name.lower()

    __repr__ = __str__


ITEMSIZES = (0, 4, 2, 2, 1, 1, 2, 4, 4, 8, 1, 8, 0, 8, 8)  # 12 is no dtype, and pickles hold the numbers

FLOATS = (DType.FLOAT32, DType.FLOAT16, DType.BFLOAT16)
INDICES = (DType.INT32, DType.INT64, DType.UINT32)


def dense_strides(shape: Sequence[int]) -> Shape:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step = step * size
    return tuple(reversed(strides))


@dataclass(frozen=True, init=False, repr=False)
class TensorSpec:
    """A shape, a dtype (torch's, or its name) and strides in elements, contiguous by default.

    >>> spec = atb.TensorSpec([4, 64], torch.bfloat16)
    >>> spec, spec.strides, spec.nbytes
    (bfloat16[4, 64], (64, 1), 512)
    """

    shape: Shape
    dtype: DType
    strides: Shape

    def __init__(self, shape: Sequence[int], dtype: object, strides: Sequence[int] | None = None) -> None:
        vars(self).update(
            shape=tuple(shape),
            dtype=dtype if isinstance(dtype, DType) else DType.of(dtype),
            strides=dense_strides(shape) if strides is None else tuple(strides),
        )

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @property
    def extent(self) -> int:
        """Bytes from the first element to the end of the last."""
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return (last + 1) * self.dtype.itemsize if self.numel else 0

    def dense(self) -> "TensorSpec":
        return TensorSpec(self.shape, self.dtype)

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"
