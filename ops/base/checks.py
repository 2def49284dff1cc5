"""The checks that shape inference is made of. An absent tensor passes them all.

>>> checks.shape("x", TensorSpec([4, 7], "float32"), "rows", 8)
Traceback (most recent call last):
atb_py.AtbError: x: expected shape [rows, 8], got float32[4, 7]
"""

from collections.abc import Sequence

from atb_py.errors import expect
from atb_py.tiling.base.spec import FLOATS, INDICES, DType, Shape, TensorSpec
from atb_py.tiling.base.view import is_unit


def dtypes(allowed: Sequence[DType], **specs: TensorSpec | None) -> None:
    for name, spec in specs.items():
        expect(not spec or spec.dtype in allowed, name, " or ".join(map(str, allowed)), spec)


def floats(**specs: TensorSpec | None) -> None:
    dtypes(FLOATS, **specs)


def indices(**specs: TensorSpec | None) -> None:
    dtypes(INDICES, **specs)


def holds(name: str, cache: TensorSpec | None, rows: TensorSpec) -> None:
    """A cache of floats takes any floats, and any other takes its own dtype."""
    dtypes(FLOATS if rows.dtype in FLOATS else [rows.dtype], **{name: cache})


def shape(name: str, spec: TensorSpec | None, *pattern: int | str) -> None:
    """A string in the pattern names an axis of any size."""
    if spec:
        sizes = zip(spec.shape, pattern, strict=False)
        fits = spec.rank == len(pattern) and all(isinstance(p, str) or size == p for size, p in sizes)
        expect(fits, name, f"shape [{', '.join(map(str, pattern))}]", spec)


def min_rank(name: str, spec: TensorSpec, rank: int) -> None:
    expect(spec.rank >= rank, name, f"{rank} or more axes", spec)


def squeezed(sizes: Shape) -> Shape:
    """Without leading axes of size 1, but never without the last."""
    while len(sizes) > 1 and sizes[0] == 1:
        sizes = sizes[1:]
    return sizes


def parameter(name: str, spec: TensorSpec | None, *sizes: int) -> None:
    """A float tensor of these sizes, give or take leading axes of size 1."""
    floats(**{name: spec})
    expect(not spec or squeezed(spec.shape) == squeezed(sizes), name, f"shape {list(sizes)}", spec)


def column(name: str, spec: TensorSpec, size: int | str = "batch") -> int:
    """Integers shaped [size] or [size, 1]. Gives their count."""
    indices(**{name: spec})
    shape(name, spec, *((size, 1) if spec.rank == 2 else (size,)))
    return spec.shape[0]


def together(**specs: TensorSpec | None) -> None:
    given = [name for name, spec in specs.items() if spec]
    for name, spec in specs.items():
        expect(spec or not given, name, f"a tensor, to go with {' and '.join(given)}", None)


def axis(name: str, value: int, rank: int) -> int:
    expect(-rank <= value < rank, name, f"an axis from {-rank} to {rank - 1}", value)
    return value % rank


def broadcasts(name: str, spec: TensorSpec | None, target: Shape) -> None:
    if spec:
        pairs = zip(reversed(spec.shape), reversed(target), strict=False)
        fits = spec.rank <= len(target) and all(is_unit(a) or a == b or a == 1 for a, b in pairs)
        expect(fits, name, f"a shape that broadcasts to {list(target)}", spec)


def broadcast(names: Sequence[str], specs: Sequence[TensorSpec]) -> Shape:
    """The shape that all broadcast to."""
    result = [1] * max(spec.rank for spec in specs)
    for name, spec in zip(names, specs, strict=True):
        for i, size in enumerate(spec.shape, len(result) - spec.rank):
            if is_unit(result[i]) or not (is_unit(size) or size == result[i] or size == 1):
                expect(result[i] == 1, name, f"a shape that broadcasts with {result}", spec)
                result[i] = size
    return tuple(result)


def epsilon(name: str, value: float) -> None:
    expect(0 <= value < float("inf"), name, "a finite value of at least 0", value)
