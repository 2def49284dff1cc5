"""A tensor's place in a plan's memory, and the rearrangements that cost no copy."""

import math
from collections.abc import Hashable, Sequence

from atb_py.tiling.base.spec import Shape, TensorSpec, dense_strides


def is_unit(size: int) -> bool:
    """True for a size that is always 1. Unlike `== 1`, it ties no plan to a symbolic size's present value."""
    return type(size) is int and size == 1


def hint(size: int) -> int:
    """A symbolic size's present value, without tying the plan to it."""
    return size if type(size) is int else getattr(size, "hint", size)


def can_equate(a: int, b: int) -> bool:
    """`a == b`, for where a yes spares work and a no is always safe. Only a yes ties the plan to the answer."""
    return hint(a) == hint(b) and a == b


class View(TensorSpec):
    """A TensorSpec with a place in memory, which is how `Op.lower` gets its tensors.

    >>> columns = View(TensorSpec([4, 8], "float32"), buffer="x").narrow(1, start=2, size=3)
    >>> columns.shape, columns.strides, columns.offset
    ((4, 3), (8, 1), 2)
    """

    buffer: Hashable
    offset: int  # in elements

    def __init__(self, spec: TensorSpec, buffer: Hashable, offset: int = 0) -> None:
        super().__init__(spec.shape, spec.dtype, spec.strides)
        vars(self).update(buffer=buffer, offset=offset)

    def strided(self, shape: Sequence[int], strides: Sequence[int], skip: int = 0) -> "View":
        return View(TensorSpec(shape, self.dtype, strides), self.buffer, self.offset + skip)

    def permute(self, *order: int) -> "View":
        return self.strided([self.shape[i] for i in order], [self.strides[i] for i in order])

    def narrow(self, axis: int, start: int, size: int, step: int = 1) -> "View":
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = size, strides[axis] * step
        return self.strided(shape, strides, start * self.strides[axis])

    def expand(self, shape: Sequence[int]) -> "View":
        """Broadcasts to `shape`, which shape inference has checked."""
        new = len(shape) - self.rank
        kept = zip(self.shape, self.strides, shape[new:], strict=True)
        strides = [0 if is_unit(size) or size != wanted else stride for size, stride, wanted in kept]
        return self.strided(shape, [0] * new + strides)

    @property
    def is_dense(self) -> bool:
        axes = zip(self.shape, self.strides, dense_strides(self.shape), strict=True)
        return all(is_unit(size) or can_equate(stride, dense) for size, stride, dense in axes)

    @property
    def has_even_rows(self) -> bool:
        """Whether it is a matrix of contiguous rows, whatever the gaps between them."""
        if self.is_dense:
            return True
        contiguous = is_unit(self.strides[-1]) and self.shape[-1] != 1  # kernels take a single column for a row
        return contiguous and bool(self.reshaped((math.prod(self.shape[:-1]), self.shape[-1])))

    def reshaped(self, shape: Shape) -> "View | None":
        """None if the strides do not allow it."""
        if not self.numel or self.is_dense:
            return self.strided(shape, dense_strides(shape))
        runs = self._runs()
        strides, left, stride = [], 1, 1
        for axis, size in reversed(list(enumerate(shape))):
            if is_unit(left) and not is_unit(size) and runs:
                left, stride = runs.pop()
            strides.append(stride)
            if is_unit(size):
                continue
            # A symbol that is 1 just now is left for its own axis, or it would have to stay 1.
            waits = type(size) is int and type(left) is not int and any(type(n) is not int for n in shape[:axis])
            whole = not waits and can_equate(left, size)
            if not whole and (hint(left) % hint(size) or left % size):
                return None
            left, stride = 1 if whole else left // size, stride * size
        return self.strided(shape, strides[::-1])

    def _runs(self) -> list[tuple[int, int]]:
        """The size and stride of each stretch of axes that steps evenly through memory."""
        runs: list[tuple[int, int]] = []
        for size, stride in zip(self.shape, self.strides, strict=True):
            if is_unit(size):
                continue
            merges = runs and can_equate(runs[-1][1], size * stride)
            runs.append((runs.pop()[0] * size if merges else size, stride))
        return runs
