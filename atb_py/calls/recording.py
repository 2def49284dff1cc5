"""What a unit call does while torch.compile or torch.export records it: it calls its `torch.ops.atb_py` operator.

Dynamo runs `record` symbolically, so that keeps to plain Python.
"""

from collections.abc import Sequence
from enum import Enum
from typing import Any

import torch
from torch._ops import OpOverload

from atb_py.calls.schemas import enum_of
from atb_py.errors import AtbError, expect
from atb_py.ops.base.call import Operator, UnitCall


class Recorder:
    def __init__(self, declared: UnitCall[..., Any], overloads: Sequence[OpOverload]) -> None:
        parameters = declared.signature.parameters
        self._name, self._names = declared.name, list(parameters)
        self._defaults = {name: p.default for name, p in parameters.items() if p.default is not p.empty}
        enums = {name: _Spellings(enum) for name, p in parameters.items() if (enum := enum_of(p.annotation))}
        self._targets = [_Target(*pair, enums) for pair in zip(declared.operators, overloads, strict=True)]

    def record(self, args: Sequence[Any], kwargs: dict[str, Any], out: Sequence[Any] | None) -> list[torch.Tensor]:
        # No zip, as torch 2.9's Dynamo takes any for a strict one.
        arguments = {**self._defaults, **{self._names[i]: value for i, value in enumerate(args)}, **kwargs}
        for target in self._targets:
            if target.takes(arguments):
                results = target.call(arguments)
                return results if out is None else _deliver(results, out)
        raise AtbError(f"{self._name}: none of its torch operators takes these arguments")


class _Spellings:
    """An enum's members as plain pairs, which the Dynamo of every torch can go through."""

    def __init__(self, enum: type[Enum]) -> None:
        self._title, self._members = enum.__name__, [(member.name, member.value) for member in enum]

    def of(self, given: Any, as_name: bool) -> Any:
        """A member's name or value, from itself, its value or its name in any case."""
        if given is None or (as_name and isinstance(given, str)):
            return given
        for name, value in self._members:
            if name == given.upper() if isinstance(given, str) else value == given:
                return name if as_name else value
        raise AtbError(f"expected a {self._title}, got {given!r}")


class _Target:
    """One operator, called with the unit call's arguments and giving its results."""

    def __init__(self, operator: Operator, overload: OpOverload, enums: dict[str, _Spellings]) -> None:
        arguments = overload._schema.arguments
        self._function, self._convert = overload.overloadpacket, operator.convert
        self._fixed, self._recordable = dict(operator.fixed), not operator.into
        self._names = [argument.name for argument in arguments]
        self._written = [argument.name for argument in arguments if argument.is_write]
        self._enums = [(a.name, enums[a.name], "str" in str(a.type)) for a in arguments if a.name in enums]

    def takes(self, arguments: dict[str, Any]) -> bool:
        for name, value in self._fixed.items():
            if not (arguments[name] is None if value is None else arguments[name] == value):
                return False
        return self._recordable

    def call(self, arguments: dict[str, Any]) -> list[torch.Tensor]:
        if self._convert is not None:
            arguments = {**arguments, **self._convert(**arguments)}
        for name, spellings, as_name in self._enums:
            arguments[name] = spellings.of(arguments[name], as_name)
        results = self._function(*[arguments[name] for name in self._names])
        results = [] if results is None else [results] if isinstance(results, torch.Tensor) else list(results)
        return results + [arguments[name] for name in self._written]


def _deliver(results: list[torch.Tensor], out: Sequence[Any]) -> list[torch.Tensor]:
    expect(len(out) == len(results), "out", f"{len(results)} tensors", len(out))
    for place, result in zip(out, results, strict=True):
        if place is not None:
            check_out(place, result)
    return [result if place is None else place.copy_(result) for place, result in zip(out, results, strict=True)]


def check_out(out: torch.Tensor, result: torch.Tensor) -> None:
    if out.shape != result.shape or out.dtype != result.dtype:
        raise AtbError(f"out: expected {result.dtype}{list(result.shape)}, got {out.dtype}{list(out.shape)}")
