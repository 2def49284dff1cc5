"""The base of the Params: ATB's mutable description of an operation, which `_bind` turns into an op."""

import copy
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from enum import IntEnum
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, GetJsonSchemaHandler, ValidationError, ValidationInfo, field_validator

from atb_py.errors import AtbError, one_line
from atb_py.ops.base.op import Op

_MAX_PROBLEMS = 4  # in one message


class ParamError(AtbError, TypeError, ValueError):
    """An unknown field or a value of the wrong type: a TypeError to torch_atb, a ValueError to pydantic."""


@contextmanager
def validating(owner: str) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        raise ParamError(f"{owner}: {'; '.join(map(_problem, error.errors()[:_MAX_PROBLEMS]))}") from None


def _problem(error: Mapping[str, Any]) -> str:
    """The input of a missing field is all of its owner."""
    got = "" if error["type"] == "missing" else f", got {one_line(repr(error['input']), 100)}"
    return f"{one_line('.'.join(map(str, error['loc'])) or 'its fields', 100)}: {error['msg']}{got}"


class Choice(IntEnum):
    """An enum that also takes a member's name, in any case.

    >>> class Rounding(Choice):
    ...     NEAREST = 0
    ...     DOWN = 1
    >>> Rounding("down")
    <Rounding.DOWN: 1>
    """

    @classmethod
    def _missing_(cls, value: object) -> Self | None:
        return cls.__members__.get(value.upper()) if isinstance(value, str) else None

    @classmethod
    def _validate(cls, value: Any) -> Self:
        try:
            return cls(value)
        except ValueError:
            raise ValueError(f"expected one of {', '.join(cls.__members__)}") from None

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: object) -> Any:
        return {"type": "function-plain", "function": {"type": "no-info", "function": cls._validate}}

    @classmethod
    def __get_pydantic_json_schema__(cls, _core_schema: object, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        values = [{"const": member.value, "title": member.name} for member in cls]
        if handler.mode == "serialization":
            return {"title": cls.__name__, "type": "integer", "anyOf": values}
        return {"title": cls.__name__, "anyOf": [*values, {"type": "string", "enum": list(cls.__members__)}]}


if TYPE_CHECKING:
    # Type checkers would give each subclass of BaseModel a constructor of keywords with exact types.
    class _Model:
        model_fields: ClassVar[dict[str, Any]]

        def __init__(self, **fields: Any) -> None: ...
        def __iter__(self) -> Iterator[tuple[str, Any]]: ...
        def __deepcopy__(self, memo: dict[int, Any] | None = None) -> Self: ...
else:
    _Model = BaseModel


class Fields(_Model):
    """A Param, or a struct within one. Fields are positional too, unless declared with `kw_only`.

    As in torch_atb, lists go in and out by copy, and a struct goes in by copy but can be edited where it is.
    """

    model_config = ConfigDict(
        extra="forbid",
        validate_assignment=True,
        defer_build=True,
        protected_namespaces=(),
        ignored_types=(type,),
        ser_json_inf_nan="constants",  # as in the json module; pydantic's null would lose the value
    )

    def __init__(self, *values: Any, **named: Any) -> None:
        owner = type(self).__name__
        names = [name for name, field in type(self).model_fields.items() if not field.kw_only]
        if len(values) > len(names):
            raise ParamError(f"{owner}: expected at most {len(names)} positional fields, got {len(values)}")
        if twice := named.keys() & names[: len(values)]:
            raise ParamError(f"{owner}: {min(twice)}: given both by position and by name")
        with validating(owner):
            super().__init__(**dict(zip(names, values, strict=False)), **named)

    def __setattr__(self, name: str, value: Any) -> None:
        with validating(type(self).__name__):
            super().__setattr__(name, value)

    if not TYPE_CHECKING:  # where `__getattribute__` would make any misspelt field pass

        def __setstate__(self, state):
            """A pickle from an earlier release lacks the fields that came after it."""
            super().__setstate__(state)
            for name, field in type(self).model_fields.items():
                if name not in vars(self):
                    vars(self)[name] = field.get_default(call_default_factory=True)

        def __getattribute__(self, name):
            value = super().__getattribute__(name)
            return value.copy() if type(value) is list else value

    def __repr__(self) -> str:
        text = json.dumps(self, default=lambda value: dict(value) if isinstance(value, Fields) else repr(value))
        return f"{type(self).__name__}: {text}"

    __str__ = __repr__

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_text_for_numbers(cls, value: Any, info: ValidationInfo) -> Any:
        numeric = cls.model_fields[str(info.field_name)].annotation in (int, float, bool, list[int], list[float])
        if numeric and any(isinstance(item, str | bytes) for item in _items(value)):
            raise ValueError("expected a number")
        return value

    @field_validator("*")
    @classmethod
    def _own(cls, value: Any) -> Any:
        if any(isinstance(item, int) and not -(2**63) <= item < 2**63 for item in _items(value)):
            raise ValueError("expected an integer of 64 bits")
        return copy.copy(value) if isinstance(value, Fields) else value


def _items(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


class Binding(NamedTuple):
    """What a Param's `_bind` gives: the op, and the order in which `Operation.forward` takes its tensors.

    >>> Binding(Linear(), ("weight", "x")).result_count
    1
    """

    op: Op
    inputs: tuple[str, ...]  # the op's inputs that this mode takes, in ATB's order
    required: int | None = None  # if set, inputs past these may be None or left out
    omissible: str | None = None  # an input that a list may lack, wherever it would stand

    @property
    def result_count(self) -> int:
        written = sum(name in self.inputs for name in self.op.writes)
        return self.op.output_count + written


class Param(Fields):
    """The base of an operation's description, as ATB has it: typed fields, which `_bind` turns into an op.

    >>> class FlipParam(Param):
    ...     def _bind(self):
    ...         return Binding(Transpose((1, 0)), ("x",))
    >>> atb.Operation(FlipParam()).forward([ones(2, 8)])[0].shape
    torch.Size([8, 2])
    """

    def _bind(self) -> Binding:
        """Checks the combination of fields, and freezes it."""
        raise NotImplementedError

    def _only_default(self, *paths: str, within: str = "") -> None:
        """Refuses, by name, modes that these fields would turn on. A path may reach into a struct."""
        for path in paths:
            *structs, name = path.split(".")
            owner: Fields = getattr(self, structs[0]) if structs else self
            if (value := getattr(owner, name)) != type(owner).model_fields[name].default:
                raise unsupported(path, value, within)


def unsupported(field: str, value: object, within: str = "", *, because: str = "") -> AtbError:
    """`within` names the mode that rules the value out, if others allow it."""
    details = (within and f" with {within}") + (because and f": {because}")
    return AtbError(f"{field}: {getattr(value, 'name', value)} is not supported{details}")


def present(**inputs: object) -> tuple[str, ...]:
    """The names whose values are true, in order."""
    return tuple(name for name, wanted in inputs.items() if wanted)
