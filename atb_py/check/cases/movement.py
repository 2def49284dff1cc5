"""Gather, Split, Concat, Transpose and Slice."""

from collections.abc import Iterator

import torch

import atb_py as atb
from atb_py.check.case import Case, Tensors, group

_DTYPES = (torch.float32, torch.bfloat16, torch.int8, torch.int64)


def _values(t: Tensors, *shape: int) -> torch.Tensor:
    return t.below(127, *shape, dtype=t.dtype)


@group(*_DTYPES)
def gather(t: Tensors) -> Iterator[Case]:
    yield Case("rows", atb.gather, _values(t, 50, 577), t.below(50, 30, 11, dtype=torch.int64), exact=True)
    yield Case("last axis", atb.gather, _values(t, 3, 4, 9), t.below(9, 2, 5, dtype=torch.uint32), axis=-1, exact=True)
    yield Case("batched", atb.GatherParam(2, 1), _values(t, 2, 3, 9, 4), t.below(9, 2, 5), exact=True)
    yield Case("one index", atb.gather, _values(t, 5, 3), t.below(5), exact=True)
    yield Case("no index", atb.gather, _values(t, 5, 3), t.below(5, 0), exact=True)


@group(*_DTYPES)
def rearrange(t: Tensors) -> Iterator[Case]:
    yield Case("equal split", atb.SplitParam(-1, 3), _values(t, 4, 9), exact=True)
    yield Case("split by sizes", atb.split, _values(t, 2, 7, 3), parts=[1, 0, 6], dim=1, exact=True)
    yield Case("concat", atb.ConcatParam(1), _values(t, 2, 3, 5), _values(t, 2, 4, 5), exact=True)
    three = (_values(t, 300, width) for width in (100, 0, 71))
    yield Case("concat of three", lambda *parts: atb.concat(parts, -1), *three, exact=True)
    yield Case("matrix transpose", atb.TransposeParam([1, 0]), _values(t, 301, 177), exact=True)
    yield Case("permutation", atb.transpose, _values(t, 2, 3, 4, 5, 6), perm=(3, 0, 2, 1, 4), exact=True)
    yield Case("slice", atb.SliceParam([1, -3, 0], [2, -1, 4]), _values(t, 4, 5, 6), exact=True)
    yield Case("whole slice", atb.slice, _values(t, 4), offsets=[0], size=[-1], exact=True)
