"""How an op declares its unit call: one typed function, from which `atb_py.calls` derives all else."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Generic, ParamSpec, TypeVar, get_args, get_origin

from pydantic import TypeAdapter
from torch import Tensor

from atb_py.errors import AtbError, expect
from atb_py.ops.base.op import Op
from atb_py.ops.base.param import validating

_P = ParamSpec("_P")
_R = TypeVar("_R")

Outputs = Sequence[Tensor | None] | None
"""The type of `out` for several results, as in `out: Outputs = None`. None within it stands for a new tensor."""
Written = Annotated[Tensor, "written in place"]


class Call(Generic[_R]):
    """Which op to make, and on which tensors. `Call[R]` says that the caller gets an R.

    `make` is an op's class, or a function that gives an op. A call that finds its plan never makes the op, so the
    attributes are part of the plan's key, and must be hashable. Absent tensors at the end may be left out.

    >>> Call(Transpose, ones(2, 8), perm=(1, 0)).op()
    Transpose(perm=(1, 0))
    """

    __slots__ = ("attributes", "make", "out", "tensors")

    def __init__(self, make: Callable[..., Op], /, *tensors: Any, out: Any = None, **attributes: Any) -> None:
        self.make, self.tensors, self.attributes = make, tensors, attributes
        self.out = out if out is None or isinstance(out, (tuple, list)) else (out,)

    def op(self) -> Op:
        """Checks the types of a user's arguments on the way."""
        if not isinstance(self.make, type):
            return self.make(**self.attributes)
        with validating(self.make.__name__):
            return _validator(self.make)(self.attributes)


@functools.cache
def _validator(op_class: type[Op]) -> Callable[[Any], Op]:
    return TypeAdapter(op_class).validate_python


def frozen(values: Any) -> Any:
    """A list as an attribute. Anything else passes, for the op to refuse by name."""
    return tuple(values) if isinstance(values, Sequence) else values


@dataclass(frozen=True)
class Operator:
    """A `torch.ops.atb_py` operator that differs from its unit call. What is left out here is as in the call.

    >>> declare = unit_call(Operator("sin_cos_tan"), Operator("trig", into=("out_sin", "out_cos")))
    """

    name: str
    arguments: str = ""  # as in torch's schemas, under the call's names
    returns: str = ""  # likewise
    fixed: Mapping[str, Any] = field(default_factory=dict)  # the call's arguments that it lacks, and their values
    into: tuple[str, ...] = ()  # more arguments, which receive the first results
    convert: Callable[..., Mapping[str, Any]] | None = None  # from the call's arguments, those to pass otherwise


class UnitCall(Generic[_P, _R]):
    """A declared call. As it is, it serves traced tensors; `atb_py.calls` publishes it for all others."""

    def __init__(self, describe: Callable[_P, Call[_R]], operators: Sequence[Operator]) -> None:
        self.describe, self.name = describe, describe.__name__
        self.operators = tuple(operators) or (Operator(self.name),)
        signature = inspect.signature(describe, eval_str=True)
        declared = signature.return_annotation
        expect(get_origin(declared) is Call, f"{self.name}: the return annotation", "Call[...]", declared)
        [result] = get_args(declared)
        self.signature = signature.replace(return_annotation=result)
        self.gives_tuple = get_origin(result) is tuple  # otherwise a lone result comes bare

    def __call__(self, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        call = self.describe(*args, **kwargs)
        for tensor in call.tensors:
            if hasattr(tensor, "record_call"):
                return self.shaped(tensor.record_call(call))  # type: ignore[no-any-return]
        raise AtbError(f"{self.name}: expected a traced tensor; outside a graph, use the published call")

    def shaped(self, results: Sequence[Any]) -> Any:
        return tuple(results) if self.gives_tuple or len(results) != 1 else results[0]


def unit_call(*operators: Operator) -> Callable[[Callable[_P, Call[_R]]], UnitCall[_P, _R]]:
    """Declares the function as an op's unit call. Its signature and its docstring are the public ones.

    It gets one torch operator of its own name, unless others are given. Of those, torch.compile and torch.export
    record the first whose fixed arguments match.

    >>> @unit_call()
    ... def flip(x: torch.Tensor, *, out: torch.Tensor | None = None) -> Call[torch.Tensor]:
    ...     return Call(Transpose, x, out=out, perm=(1, 0))
    >>> atb.graph(lambda x: flip(x))(ones(2, 8)).shape
    torch.Size([8, 2])
    """
    return lambda describe: UnitCall(describe, operators)
