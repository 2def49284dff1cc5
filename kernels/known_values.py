"""Integers that the host has just sent to a device, so that a step which wants them on the host need not wait."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from torch import Tensor

_known: ContextVar[Mapping[Hashable, Sequence[int]] | None] = ContextVar("known values", default=None)


def _place(vector: Tensor) -> Hashable:
    return vector.device, vector.data_ptr(), vector.dtype, len(vector), len(vector) > 1 and vector.stride(0)


@contextmanager
def knowing(*pairs: tuple[Tensor, Sequence[int] | None]) -> Iterator[None]:
    """The caller's word that each vector holds these values, once the work enqueued so far is done."""
    token = _known.set({_place(vector): values for vector, values in pairs if values is not None})
    try:
        yield
    finally:
        _known.reset(token)


def known_values(vector: Tensor) -> Sequence[int] | None:
    return (_known.get() or {}).get(_place(vector))
