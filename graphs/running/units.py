"""A single operator call: a plan of one node or, given traced tensors, a node of their graph."""

from collections.abc import Callable, Sequence
from dataclasses import fields
from functools import cache
from typing import Any

import torch
from pydantic import TypeAdapter
from torch.compiler import is_dynamo_compiling

from atb_py.errors import expect
from atb_py.graphs.passes import Options
from atb_py.graphs.planning.compiler import Function
from atb_py.graphs.running.cache import PlanCache
from atb_py.graphs.tracing.traced import record, tracer_of
from atb_py.ops.base.op import Op
from atb_py.ops.base.param import validating

# An op's class, or a function that makes an op, and then the arguments for it.
Recipe = tuple[Any, ...]

_CAPACITY = 2048

# While torch records a program, a call has to be one of its operators. `integrations` provides them.
call_operator: Callable[[Recipe, Sequence[Any], Any], list[torch.Tensor]]
# torch.export and fake tensors work by dispatch modes. Unlike `is_compiling`, this count is the thread's own.
_dispatch_modes = torch._C._len_torch_dispatch_stack


def call(recipe: Recipe, tensors: Sequence[Any], out: Any = None) -> list[torch.Tensor]:
    """`out` is None, a tensor, or a sequence with a tensor or None for each result."""
    if out is not None and not isinstance(out, tuple | list):
        out = (out,)
    if (is_dynamo_compiling() or _dispatch_modes()) and not tracer_of(tensors):
        return call_operator(recipe, tensors, out)  # noqa: F821 (set by `integrations`)
    entry = _plans.lookup(recipe, tensors)
    if entry is None:
        if tracer_of(tensors):
            expect(out is None, "out", "None while a graph is traced", "a tensor")
            return record(make_op(recipe), *tensors)  # type: ignore[return-value]
        entry = _plans.plan(recipe, tensors)
    return entry.run(tensors, out)


def make_op(recipe: Recipe) -> Op:
    """Checks the types of a user's arguments on the way."""
    maker, *arguments = recipe
    if not isinstance(maker, type):
        return maker(*arguments)  # type: ignore[no-any-return]
    names = [field.name for field in fields(maker) if not field.kw_only]
    with validating(maker.__name__):
        return _validator(maker)(dict(zip(names, arguments, strict=False)))


@cache
def _validator(op_class: type[Op]) -> Callable[[Any], Op]:
    return TypeAdapter(op_class).validate_python


def _function(recipe: Recipe) -> Function:
    op = make_op(recipe)

    def body(inputs: Sequence[Any]) -> tuple[None, Sequence[Any]]:
        expect(tracer_of(inputs), op.name, "tensors", None)
        return None, record(op, *inputs)

    return Function(op.name, op.input_names, body, options=Options(fuse=False))


_plans = PlanCache(_function, _CAPACITY)
