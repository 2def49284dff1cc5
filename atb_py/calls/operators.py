"""The unit calls as `torch.ops.atb_py.*`.

An operator runs its unit call. Its fake kernel traces that same call, so shapes are checked and inferred in one place.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, get_args

import torch
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map_only

from atb_py.calls.gradients import without_gradient
from atb_py.calls.recording import check_out
from atb_py.calls.schemas import schema_of
from atb_py.errors import expect, naming
from atb_py.graphs.ir.constants import Snapshots
from atb_py.graphs.ir.graph import Value
from atb_py.graphs.tracing.table import ROWS
from atb_py.graphs.tracing.traced import Traced
from atb_py.graphs.tracing.tracer import Tracer
from atb_py.ops.base.call import Operator, UnitCall
from atb_py.tiling.base.spec import TensorSpec

_library = torch.library.Library("atb_py", "FRAGMENT")


def define_operators(declared: UnitCall[..., Any], function: Callable[..., Any]) -> list[OpOverload]:
    """Defines all of the call's operators or, if one is refused, none."""
    with naming(declared.name):
        for name in (declared.name, *(operator.name for operator in declared.operators)):
            expect(not hasattr(torch.ops.atb_py, name), "name", "a free one", f"that of torch.ops.atb_py.{name}")
        schemas = [schema_of(operator, declared.signature) for operator in declared.operators]
    result_count = len(get_args(declared.signature.return_annotation))
    return [
        _define(schema, operator, function, result_count)
        for schema, operator in zip(schemas, declared.operators, strict=True)
    ]


def _define(schema: str, operator: Operator, function: Callable[..., Any], result_count: int) -> OpOverload:
    _library.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    overload: OpOverload = getattr(torch.ops.atb_py, operator.name).default
    kernels = _Kernels(overload._schema, operator, function, result_count)
    _library.impl(operator.name, kernels.run, "CompositeExplicitAutograd")
    _library.impl(operator.name, kernels.fake, "Meta")
    _library.impl(operator.name, partial(without_gradient, overload), "Autograd")
    ROWS[overload] = kernels.run
    return overload


class _Kernels:
    """Both take the operator's arguments, and give its results."""

    def __init__(self, schema: Any, operator: Operator, function: Callable[..., Any], result_count: int) -> None:
        self._names = [argument.name for argument in schema.arguments]
        # Torch leaves out an argument that equals its default, which the unit call might take for one not given.
        self._defaults = {a.name: a.default_value for a in schema.arguments if a.has_default_value()}
        self._function, self._into = partial(function, **operator.fixed), operator.into
        self._new = [None] * (result_count - len(operator.into))
        self._writes, self._returned = schema.is_mutable, len(schema.returns)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        arguments, places = self._bind(args, kwargs)
        if places:
            arguments["out"] = places + self._new
        return self._unwritten(self._function(**arguments))

    def fake(self, *args: Any, **kwargs: Any) -> Any:
        arguments, places = self._bind(args, kwargs)
        first = next(leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor))
        tracer = Tracer(first.device, Snapshots())
        arguments = tree_map_only(torch.Tensor, lambda x: stand_in(tracer, x.shape, x.dtype), arguments)
        results = tree_map_only(Traced, lambda x: first.new_empty(x.shape, dtype=x.dtype), self._function(**arguments))
        for i, place in enumerate(places):
            check_out(place, results[i])
        return self._unwritten(results)

    def _bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[dict[str, Any], list[Any]]:
        """The unit call's arguments, and the tensors that receive results."""
        arguments = self._defaults | dict(zip(self._names, args, strict=False), **kwargs)
        return arguments, [arguments.pop(name) for name in self._into]

    def _unwritten(self, results: Any) -> Any:
        if not self._writes:
            return results
        new = tree_leaves(results)[len(self._into) :][: self._returned]
        return new[0] if len(new) == 1 else tuple(new) or None


def stand_in(tracer: Tracer, shape: Sequence[int], dtype: torch.dtype) -> Traced:
    return Traced(tracer, Value(TensorSpec(shape, dtype)))
