"""`@atb.custom_op`: a user's torch function as a node of a graph."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from atb_py.errors import AtbError, expect
from atb_py.graphs.ir.constants import version_of
from atb_py.graphs.ir.signature import check_tensor
from atb_py.graphs.tracing import nesting
from atb_py.graphs.tracing.dispatch import paused
from atb_py.graphs.tracing.traced import record, tracer_of
from atb_py.ops.base.op import Op
from atb_py.tiling.base.spec import FLOATS, TensorSpec


@dataclass(frozen=True, eq=False)
class _Custom(Op):
    pure = False

    function: Callable[..., Any]
    arguments: nesting.Structure
    arity: int
    specs: Sequence[TensorSpec]
    originals: Iterable[torch.Tensor]  # of the graph's constants

    __eq__, __hash__ = object.__eq__, object.__hash__

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)

    @property
    def input_names(self) -> tuple[str, ...]:
        return tuple(f"tensor {i}" for i in range(self.arity))

    def infer(self, *_: object) -> Sequence[TensorSpec]:
        return self.specs

    def reference(self, *tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        originals = list(self.originals)
        versions, kept = _versions(tensors), _versions(originals)
        _, results = _call(self.function, self.arguments, tensors)
        if versions != _versions(tensors):
            raise AtbError("a custom op must not write its inputs")
        if kept != _versions(originals):
            raise AtbError(
                "a custom op wrote a tensor that the graph holds as a constant, and would read stale; "
                "read that tensor within the custom op, and return what is needed"
            )
        for result, spec in zip(results, self.specs, strict=False):
            expect(
                result.is_floating_point() == (spec.dtype in FLOATS),
                "a result",
                f"{spec.dtype}, as planned",
                result.dtype,
            )
        return results


def _versions(tensors: Iterable[torch.Tensor]) -> list[int]:
    return list(map(version_of, tensors))


def _call(function: Callable[..., Any], arguments: nesting.Structure, inputs: Sequence[Any]) -> tuple[Any, list[Any]]:
    args, kwargs = nesting.unflatten(arguments, iter(inputs))
    results: list[Any] = []
    return nesting.flatten(function(*args, **kwargs), results), results


def _rehearse(
    function: Callable[..., Any], arguments: nesting.Structure, tensors: Sequence[Any]
) -> tuple[Any, list[Any]]:
    """Learns the results' specs from one call on zeros."""
    zeros = [torch.zeros([int(n) for n in x.shape], dtype=x.dtype, device=x.device) for x in tensors]
    try:
        structure, results = _call(function, arguments, zeros)
    except Exception as error:
        raise AtbError(f"custom op {function!r} failed on zeros ({error}); if it must, give it `infer=`") from error
    for result in results:
        check_tensor("the custom op's result", result)
    return structure, [TensorSpec(result.shape, result.dtype) for result in results]


def custom_op(function: Callable[..., Any] | None = None, *, infer: Callable[..., Any] | None = None) -> Any:
    """Lets a graph call a torch function, which then runs in Python between native launches.

    To learn the shapes of its results, planning calls it once on zeros. `infer` avoids that: it takes the same
    arguments with a TensorSpec for each tensor, and returns specs. The function must not write or keep its inputs,
    nor write a tensor that the rest of the graph captures.

    >>> clipped = atb.custom_op(lambda x: x / x.max() if x.max() > 1 else x)
    >>> atb.graph(lambda x: clipped(x * 2) + 1)(tensor([1.0, 2.0]))
    tensor([1.5000, 2.0000])
    """
    if function is None:
        return functools.partial(custom_op, infer=infer)

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        tensors: list[Any] = []
        arguments = nesting.flatten((args, kwargs), tensors)
        if not (tracer := tracer_of(tensors)):
            return function(*args, **kwargs)
        if infer:
            structure, specs = _call(infer, arguments, [TensorSpec(x.shape, x.dtype) for x in tensors])
        else:
            with paused():
                structure, specs = _rehearse(function, arguments, tensors)
        op = _Custom(function, arguments, len(tensors), specs, tracer.captures.originals)
        for path, leaf in nesting.leaves(structure, "result"):
            expect(leaf is None or leaf[1] is None, f"{op.name}: {path}", "a tensor", leaf and leaf[0].__name__)
        return nesting.unflatten(structure, iter(record(op, *tensors)))

    return wrapper
