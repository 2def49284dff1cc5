"""Writes the operator reference from the Params themselves."""

import inspect
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import IntEnum

import atb_py
from atb_py.calls.publishing import PUBLISHED
from atb_py.check.support import CAVEAT, DEVICES, WAYS, Entry
from atb_py.ops.base.param import Fields

_INTRODUCTION = """\
# Operators

Each operation is a Param, for `Operation(param).forward(inputs)` or for a node of a `Builder`. Fields are listed in
the order of the constructor. An enum field takes a member, its value or its name. Braces mark an input that only some
modes take. The modes listed are those in the case list; [Coming from ATB](coming-from-atb.md) lists the refused ones.

The common operations are also [unit calls](#unit-calls). The examples assume `import torch`,
`from torch import ones, tensor, zeros` and `import atb_py as atb`.
`atb ops --markdown > docs/operators.md` generates this page."""
_UNIT_CALLS = """\
These have torch's defaults, not ATB's. Each gives new tensors, or writes `out=`; inside `@atb.graph`, it adds a node.
In attention, the scale defaults to 1 / sqrt(D), and K and V may have fewer heads than Q. With `causal`, the last query
stands at the last key. A `window` of W lets a query see W keys, up to its own, and no later one unless
`window_after` says how many. [Attention](attention.md#scoring) defines `soft_cap` and `sinks`."""


def markdown(entries: Sequence[Entry]) -> str:
    """Of the library's own operations, so that the page is the same whatever else is installed."""
    entries = [entry for entry in entries if entry.param.__module__ == "atb_py"]
    rows = ([f"[{entry.name}](#{entry.name.lower()})", *map(entry.ways, DEVICES)] for entry in entries)
    parts = [_INTRODUCTION, "\n".join(f"- **{way}**: {meaning}." for way, meaning in WAYS.items()), CAVEAT]
    parts.append(_table(["Operation", *DEVICES], rows))
    parts += ["## Unit calls", _UNIT_CALLS, *_unit_calls()]
    for entry in entries:
        parts += _section(entry)
    shared = [value for name in sorted(atb_py.__all__) if _is_enum(value := getattr(atb_py, name))]
    parts += ["## Shared enums", _table(["Enum", "Members"], ([f"`{e.__name__}`", _members(e)] for e in shared))]
    return "\n\n".join(parts) + "\n"


def _unit_calls() -> Iterator[str]:
    for name, call in sorted(PUBLISHED.items()):
        if call.__module__ == "atb_py":
            yield f"### atb.{name}"
            yield from _described(call, heading=f"{_signature(call)}\n\n")


def _described(value: object, heading: str = "") -> Iterator[str]:
    """Its docstring, with the example in a block of its own."""
    text, prompt, example = (inspect.getdoc(value) or "").partition(">>> ")
    yield f"```text\n{heading}{text.rstrip()}\n```"
    if example:
        yield f"```pycon\n{prompt}{example}\n```"


def _signature(function: Callable[..., object]) -> str:
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return textwrap.fill(f"{function.__name__}{inspect.Signature(parameters)}", 120, subsequent_indent=" " * 8)


def _section(entry: Entry) -> Iterator[str]:
    yield f"## {entry.name}"
    yield from _described(entry.param)
    if fields := list(_fields(entry.param())):
        yield _table(["Field", "Default", "Values"], fields)
    if entry.modes:
        rows = (
            [_code(mode.settings) or "default", ", ".join(mode.inputs), str(mode.output_count), mode.way("cpu")]
            for mode in entry.modes
        )
        yield _table(["Mode", "Inputs", "Results", "cpu"], rows)


def _fields(defaults: Fields, prefix: str = "") -> Iterator[list[str]]:
    for name, value in defaults:
        label = f"`{prefix}{name}`" + (" (keyword only)" if type(defaults).model_fields[name].kw_only else "")
        if isinstance(value, Fields):
            yield from _fields(value, f"{prefix}{name}.")
        elif isinstance(value, IntEnum):
            enum = type(value)
            shared = getattr(atb_py, enum.__name__, None) is enum
            yield [label, f"`{value.name}`", f"[`{enum.__name__}`](#shared-enums)" if shared else _members(enum)]
        else:
            yield [label, f"`{value!r}`", ""]


def _is_enum(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, IntEnum)


def _members(enum: type[IntEnum]) -> str:
    return _code(f"{member.name}={member.value}" for member in enum)


def _code(items: Iterable[str]) -> str:
    return ", ".join(f"`{item}`" for item in items)


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows))
