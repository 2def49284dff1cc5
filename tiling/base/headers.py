"""Writes the C++ side of every tiling struct."""

import importlib
import pkgutil
from collections.abc import Iterator
from dataclasses import is_dataclass
from enum import IntEnum
from pathlib import Path
from typing import Any

from atb_py.errors import expect
from atb_py.tiling import formats, processors
from atb_py.tiling.base import spec
from atb_py.tiling.base.heads import HeadNorm
from atb_py.tiling.base.spec import DType, TensorSpec
from atb_py.tiling.base.struct import WORD, Field, RangeTiling, Tiling, fingerprint, layout, words
from atb_py.tiling.factors import Decoding

_SCALARS = {int: "int64_t", bool: "bool", float: "float", TensorSpec: "Layout", DType: "DType"}
# extend.h needs these, whether a tiling has them or not.
_SHARED = (HeadNorm, formats.Format, processors.Multiplier, Decoding)


def tilings(package: str = "atb_py.tiling") -> Iterator[type[Tiling]]:
    """The tiling struct of every kernel."""
    for found in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}."):
        for value in vars(importlib.import_module(found.name)).values():
            own = isinstance(value, type) and issubclass(value, Tiling) and value.__module__ == found.name
            if own and value not in (Tiling, RangeTiling):
                yield value


def _type(field: Field) -> str:
    name = _SCALARS.get(field.type) or field.type.__name__
    return f"Array<{name}, {field.capacity}>" if field.capacity else name


def _definition(kind: Any) -> str:
    name = kind.__name__
    if issubclass(kind, IntEnum):
        return f"enum class {name} : int64_t {{ {', '.join(f'{m.name} = {m.value}' for m in kind)} }};"
    members = "".join(f"  alignas({WORD}) {_type(field)} {field.name};\n" for field in layout(kind))
    return f"struct {name} {{\n{members}}};\nstatic_assert(sizeof({name}) == {WORD * words(kind)});"


def _arguments(tiling: type[Tiling]) -> str:
    """The base of the kernel: the tiling's fields by name, with pointers for its tensors and its scratch arrays."""
    members, pointer = [], 0
    for field in layout(tiling):
        if field.type is TensorSpec:
            holder, source = ("Tensors", "pointers + %d") if field.capacity else ("Tensor", "pointers[%d]")
            members.append(f"const {holder} {field.name}{{{source % pointer}, tiling.{field.name}}};")
            pointer += field.capacity or 1
        elif field.element:
            array = f"{field.element.ctype}*"
            members.append(f"{array} const {field.name} = reinterpret_cast<{array}>(scratch + tiling.{field.name});")
        elif field.name not in ("scratch", "workspace"):
            reference = "&" if field.capacity or is_dataclass(field.type) else ""
            members.append(f"const {_type(field)}{reference} {field.name} = tiling.{field.name};")
    head = [
        f'static constexpr const char* kName = "{tiling.kernel}";',
        f"static constexpr uint32_t kFingerprint = {fingerprint(tiling)};",
        f"static_assert({pointer} <= kMaxOperands);",
        f"const {tiling.__name__}& tiling;",
        "void* const* pointers;",
        "std::byte* scratch;",
    ]
    body = "".join(f"  {line}\n" for line in head + members)
    return f"struct {tiling.__name__.removesuffix('Tiling')}Arguments {{\n{body}}};"


def _constants(*modules: Any) -> list[str]:
    """The modules' public integers, and their tables of them: MAX_RANK becomes kMaxRank."""
    public = {
        name: value for module in modules for name, value in vars(module).items() if name.isupper() and name[0] != "_"
    }
    lines = []
    for name, value in public.items():
        declared = f"inline constexpr int64_t k{name.title().replace('_', '')}"
        if type(value) is int:
            lines.append(f"{declared} = {value};")
        elif type(value) is tuple and all(type(item) is int for item in value):
            lines.append(f"{declared}[] = {{{', '.join(map(str, value))}}};")
    return lines


def _header(includes: list[str], parts: list[str]) -> str:
    lines = ["// Generated from the Python tiling modules.", "#pragma once", "#include <cstdint>"]
    lines += [f'#include "{include}.h"' for include in includes]
    return "\n".join([*lines, "namespace atb {", *parts, "}  // namespace atb", ""])


def _struct_headers(kind: Any) -> dict[str, str]:
    """The header of an enum or a struct, and those of the types within it."""
    nested = [] if issubclass(kind, IntEnum) else [f.type for f in layout(kind) if f.type not in _SCALARS]
    headers = {name: text for inner in nested for name, text in _struct_headers(inner).items()}
    includes = [f"tiling/{name}" for name in headers]
    if issubclass(kind, Tiling):
        headers[kind.kernel] = _header(["common/kernel", *includes], [_definition(kind), _arguments(kind)])
    else:
        headers[kind.__name__] = _header(["tiling/spec", *includes], [_definition(kind)])
    return headers


def main(package: str, folder: Path) -> None:
    headers = {"spec": _header([], [_definition(DType), *_constants(spec, formats, processors)])}
    for kind in (*_SHARED, *tilings(package)):
        for name, text in _struct_headers(kind).items():
            expect(
                headers.setdefault(name, text) == text, kind.__name__, "types with names of their own", f"two {name}"
            )
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in headers.items():
        path = folder / f"{name}.h"
        if not path.exists() or path.read_text() != text:
            path.write_text(text)
