"""Views in one call each, for ops that are composed of others."""

from typing import Any

from atb_py.ops.base.op import Emitter, Value
from atb_py.ops.movement.reshape import Reshape
from atb_py.ops.movement.slice import Narrow


def reshaped(emit: Emitter, x: Value, *shape: int) -> Any:
    return emit(Reshape(shape), x)[0]


def columns(emit: Emitter, x: Value, *widths: int) -> list[Any]:
    """Consecutive slices of the last axis, from its start."""
    return [emit(Narrow(x.spec.rank - 1, sum(widths[:i]), width), x)[0] for i, width in enumerate(widths)]
