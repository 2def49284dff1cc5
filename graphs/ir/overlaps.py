"""Finds tensors that share memory."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from types import SimpleNamespace

import numpy as np

from atb_py.tiling.base.spec import TensorSpec

_MAX_WORK = 100_000


def overlapping(starts: Sequence[int], extents: Sequence[int]) -> Iterator[tuple[int, int]]:
    """The pairs of byte ranges that meet."""
    order = sorted(range(len(starts)), key=starts.__getitem__)
    for position, i in enumerate(order):
        end = starts[i] + extents[i]
        while (position := position + 1) < len(order) and starts[j := order[position]] < end:
            if extents[j]:
                yield i, j


@lru_cache(maxsize=4096)
def share_elements(first: TensorSpec, second: TensorSpec, distance: int) -> bool:
    """Whether tensors whose ranges meet, `distance` bytes apart, have a byte in common. K and V often interleave."""
    try:
        return bool(np.shares_memory(_phantom(first, 0), _phantom(second, distance), max_work=_MAX_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _phantom(spec: TensorSpec, offset: int) -> np.ndarray:
    """An array of this layout, over memory that is never touched."""
    size = spec.dtype.itemsize
    strides = tuple(stride * size for stride in spec.strides)
    interface = {
        "version": 3,
        "shape": spec.shape,
        "strides": strides,
        "typestr": f"|V{size}",
        "data": (64 + offset, True),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def repeats_elements(spec: TensorSpec) -> bool:
    """False where each axis steps past all of the finer ones, as in every view but a few of as_strided's."""
    reach = 0
    for stride, size in sorted(zip(spec.strides, spec.shape, strict=True)):
        if size > 1 and stride <= reach:
            return spec.numel > 0
        reach += (size - 1) * stride
    return False
