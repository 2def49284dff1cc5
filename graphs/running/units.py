"""A single operator call: a plan of one node or, given traced tensors, a node of their graph."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from atb_py.errors import expect
from atb_py.graphs.passes import Options
from atb_py.graphs.planning.function import Function
from atb_py.graphs.running.cache import PlanCache
from atb_py.graphs.tracing.traced import Traced, record, tracer_of
from atb_py.ops.base.call import Call

_CAPACITY = 2048


def run(call: Call[Any]) -> Sequence[Any]:
    tensors = call.tensors
    static = (call.make, len(tensors), *call.attributes.items())
    plan = _plans.lookup(static, tensors)
    if plan is None:
        if tracer_of(tensors):
            return Traced.record_call(call)
        plan = _plans.get(_by_value(static), tensors)
    return plan._run(tensors, call.out)


def _by_value(static: Any) -> Any:
    """With numbers for 0-dim tensors and arrays. As a key, a tensor would stand for the first value that it had."""
    if type(static) is tuple:
        return tuple(map(_by_value, static))
    return static.item() if isinstance(static, torch.Tensor | np.ndarray) and static.ndim == 0 else static


def _function(static: Any) -> Function:
    make, count, *attributes = static
    op = Call[Any](make, **dict(attributes)).op()

    def body(inputs: Sequence[Any]) -> tuple[None, Sequence[Any]]:
        expect(tracer_of(inputs), op.name, "tensors", None)
        return None, record(op, *inputs)

    return Function(op.name, op.input_names[:count], body, options=Options(fuse=False))


_plans = PlanCache(_function, _CAPACITY)
