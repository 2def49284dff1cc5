"""Writes an operator's schema from the signature of its unit call."""

from collections.abc import Iterator, Sequence
from enum import Enum
from inspect import Parameter, Signature
from string import ascii_lowercase
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

from torch import Tensor

from atb_py.errors import AtbError
from atb_py.ops.base.call import Operator, Written

_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    bool: "bool",
    int: "int",
    float: "float",
    str: "str",
    Sequence[Tensor]: "Tensor[]",
    Sequence[int]: "SymInt[]",
    Sequence[float]: "float[]",
}


def schema_of(operator: Operator, signature: Signature) -> str:
    parameters = [p for p in signature.parameters.values() if p.name != "out" and p.name not in operator.fixed]
    parameters += [Parameter(name, Parameter.KEYWORD_ONLY, annotation=Written) for name in operator.into]
    written = sum(p.annotation == Written for p in parameters)
    arguments = operator.arguments or ", ".join(_arguments(parameters))
    return f"{operator.name}({arguments}) -> {operator.returns or _returns(signature.return_annotation, written)}"


def enum_of(annotation: Any) -> type[Enum] | None:
    return next((kind for kind in _members(annotation) if isinstance(kind, type) and issubclass(kind, Enum)), None)


def _members(annotation: Any) -> tuple[Any, ...]:
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)


def _arguments(parameters: Sequence[Parameter]) -> Iterator[str]:
    """All are positional, so only those after the last required one keep their defaults."""
    aliases = iter(ascii_lowercase)
    for i, parameter in enumerate(parameters):
        kind = f"Tensor({next(aliases)}!)" if parameter.annotation == Written else _type(parameter)
        has_default = all(later.default is not later.empty for later in parameters[i:])
        yield f"{kind} {parameter.name}" + (f"={_default(parameter, kind)}" if has_default else "")


def _type(parameter: Parameter) -> str:
    """A union goes as its first member, and an enum as an int."""
    members = _members(parameter.annotation)
    first = int if members[0] is enum_of(parameter.annotation) else members[0]
    if first not in _TYPES:
        raise AtbError(f"{parameter.name}: expected a type that torch's operators take, got {parameter.annotation}")
    kind = "int[1]" if members[:2] == (int, Sequence[int]) else _TYPES[first]
    return kind + "?" * (NoneType in members)


def _default(parameter: Parameter, kind: str) -> str:
    value, enum = parameter.default, enum_of(parameter.annotation)
    if enum and value is not None:
        value = enum(value).name if kind.startswith("str") else enum(value).value
    return repr(list(value) if isinstance(value, tuple) else value)


def _returns(result: Any, written: int) -> str:
    """A unit call gives back the tensors that it writes, and an operator must not."""
    items = get_args(result) if get_origin(result) is tuple else (result,)
    if items == (Tensor, ...) and not written:
        return "Tensor[]"
    if any(item is not Tensor for item in items):
        raise AtbError(f"the result: expected a Tensor or a tuple of them, or else an Operator's returns, got {result}")
    return f"({', '.join(['Tensor'] * (len(items) - written))})"
