"""Tiling structs: declared once as dataclasses, serialized here, and read by every back end.

Each scalar takes one little-endian 8-byte word (a float is fp32, in the low half). A tensor is its dtype,
its rank, then MAX_RANK sizes and MAX_RANK strides. An array is its length, then room for its capacity.
A scratch array is its offset, in bytes.
"""

import struct
import zlib
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import MISSING, dataclass, fields, is_dataclass
from enum import IntEnum
from functools import cache
from itertools import zip_longest
from typing import Annotated, Any, ClassVar, NamedTuple, Self, TypeAlias, TypeVar, get_args, get_origin, get_type_hints

from atb_py.tiling.base.platform import Platform, ceil_div, round_up
from atb_py.tiling.base.spec import MAX_RANK, DType, TensorSpec

_T = TypeVar("_T", bound="Tiling")

WORD = 8
TENSOR_WORDS = 2 + 2 * MAX_RANK

_CACHE_LINE = 64
_HEADER = dict.fromkeys(("blocks", "finish_blocks", "scratch", "workspace"), int)  # TilingHeader, in runtime/abi.h

Indices = Annotated[TensorSpec, "indices"]
"""A tensor whose values address memory, as in `seq_len: Indices`. The kernel's check reads it before the launch."""
OptionalIndices = Annotated[TensorSpec | None, "indices"]


class Element(NamedTuple):
    ctype: str
    size: int


class Scratch:
    """Types for a field that is an array which each core has to itself, and which begins on a cache line.

    `tile` sets the field to the number of elements, and the C++ kernel finds a pointer under the field's name.

    >>> row_buffer: Scratch.Float = 0  # a field of a tiling
    """

    Float: TypeAlias = Annotated[int, Element("float", 4)]
    Double: TypeAlias = Annotated[int, Element("double", 8)]
    Int16: TypeAlias = Annotated[int, Element("int16_t", 2)]
    Int32: TypeAlias = Annotated[int, Element("int32_t", 4)]
    Int64: TypeAlias = Annotated[int, Element("int64_t", 8)]
    Byte: TypeAlias = Annotated[int, Element("std::byte", 1)]


class Field(NamedTuple):
    name: str
    type: Any  # int, bool, float, an IntEnum, TensorSpec or a dataclass; for an array, of its elements
    capacity: int  # 0 unless the field is an array: Annotated[tuple[X, ...], capacity]
    offset: int  # in words
    indices: bool
    element: Element | None  # of a scratch array


class Operand(NamedTuple):
    name: str  # entry i of an array is `name_i`
    spec: Any  # a TensorSpec, or None for an absent tensor
    indices: bool


@dataclass(frozen=True, kw_only=True)
class Tiling:
    """A launch's tensors and attributes, as its op gives them, and the split that `tile` adds.

    The kernel receives one pointer for each tensor field, in the order of declaration.

    >>> Tiling().with_variant(blocks=4, COLUMNS=128).variant
    (('COLUMNS', 128),)
    """

    kernel: ClassVar[str] = ""  # the name of the module, here and in each back end

    blocks: int = 0
    finish_blocks: int = 0  # a second round of blocks, which starts when all of the first have ended
    workspace: int = 0  # bytes that the blocks share
    variant: tuple[tuple[str, Any], ...] = ()  # compiled into an accelerator's kernel, and so not serialized

    def __init_subclass__(cls) -> None:
        cls.kernel = cls.__module__.rpartition(".")[2]

    def tile(self, platform: Platform) -> Self:
        """A copy for the C++ kernel, with the split across cores, the tile sizes and the scratch decided."""
        raise NotImplementedError

    def tile_accelerator(self, platform: Platform) -> Self:
        """The same for the Triton kernel, if there is one. It ends in `with_variant`."""
        raise NotImplementedError

    def with_variant(self, blocks: int, **variant: Any) -> Self:
        """Each variant is compiled anew, so it follows from widths, dtypes and modes, never from a count of tokens."""
        return changed(self, blocks=blocks, variant=tuple(variant.items()))

    def operands(self) -> Iterator[Operand]:
        """One for each pointer that the kernel receives."""
        for field in layout(type(self)):
            if field.type is TensorSpec:
                value = getattr(self, field.name)
                if field.capacity:
                    for i, spec in zip_longest(range(field.capacity), value):
                        yield Operand(f"{field.name}_{i}", spec, field.indices)
                else:
                    yield Operand(field.name, value, field.indices)

    def sets_only(self, names: Container[str]) -> bool:
        return sets_only(self, names)

    def to_bytes(self) -> bytes:
        return _serialize_struct(type(self), vars(self) | self._scratch_offsets())

    def _scratch_offsets(self) -> dict[str, int]:
        """Where each scratch array begins, and under `scratch` where the last ends."""
        offsets, end = {}, 0
        for field in layout(type(self)):
            if field.element:
                offsets[field.name] = end
                end += round_up(getattr(self, field.name) * field.element.size, _CACHE_LINE)
        return offsets | {"scratch": end}


def sets_only(struct: Any, names: Container[str]) -> bool:
    """Whether every other field is absent, zero or at its default, so that a kernel may pass it over."""
    others = [(getattr(struct, field.name), field.default) for field in fields(struct) if field.name not in names]
    return all(not value if default is MISSING else value == default for value, default in others)


def changed(tiling: _T, **values: Any) -> _T:
    """`dataclasses.replace` in a tenth of its time, which every new plan pays several times for each launch."""
    copy = object.__new__(type(tiling))
    vars(copy).update(vars(tiling), **values)
    if len(vars(copy)) != len(vars(tiling)):
        raise TypeError(f"{type(tiling).__name__} has no field {min(vars(copy).keys() - vars(tiling).keys())!r}")
    return copy


@dataclass(frozen=True, kw_only=True)
class RangeTiling(Tiling):
    """For kernels whose work is one range of equal items: block b takes the b-th run of `per_block`.

    >>> tiling = RangeTiling().split(Platform("cpu", 2, 1 << 20), items=1000, item_work=100)
    >>> tiling.blocks, tiling.per_block
    (2, 500)
    """

    items: int = 0
    per_block: int = 0

    def split(self, platform: Platform, items: int, item_work: int, multiple: int = 1, **rest: Any) -> Self:
        per_block = platform.share(items, item_work, multiple=multiple)
        return changed(self, items=items, per_block=per_block, blocks=ceil_div(items, per_block), **rest)


def _serialized_types(struct_type: Any) -> dict[str, Any]:
    hints = get_type_hints(struct_type, include_extras=True)
    declared = {field.name: hints[field.name] for field in fields(struct_type) if field.name != "variant"}
    return _HEADER | declared if issubclass(struct_type, Tiling) else declared


def _layout(struct_type: Any) -> tuple[Field, ...]:
    result, offset = [], 0
    for name, hint in _serialized_types(struct_type).items():
        kind, note = get_args(hint) if get_origin(hint) is Annotated else (hint, None)
        while get_args(kind):  # down to the X of `X | None` and of `tuple[X, ...]`
            kind = get_args(kind)[0]
        capacity = note if isinstance(note, int) else 0
        element = note if isinstance(note, Element) else None
        result.append(Field(name, kind, capacity, offset, note == "indices", element))
        offset += _field_words(result[-1])
    return tuple(result)


layout: Callable[[Any], tuple[Field, ...]] = cache(_layout)


def _described(kind: Any) -> object:
    if kind is TensorSpec:
        return MAX_RANK, _described(DType)
    if is_dataclass(kind):
        return [(field.name, _described(field.type), field.capacity, field.element) for field in layout(kind)]
    return [(member.name, member.value) for member in kind] if issubclass(kind, IntEnum) else kind.__name__


def _fingerprint(kind: Any) -> int:
    """Changes with the name, the type or the place of any field, and with the numbers of any enum among them."""
    return zlib.crc32(repr(_described(kind)).encode())


fingerprint: Callable[[Any], int] = cache(_fingerprint)


def words(kind: Any) -> int:
    if kind is TensorSpec:
        return TENSOR_WORDS
    return sum(_field_words(field) for field in layout(kind)) if is_dataclass(kind) else 1


def _field_words(field: Field) -> int:
    return 1 + field.capacity * words(field.type) if field.capacity else words(field.type)


_TENSOR = struct.Struct(f"<{TENSOR_WORDS}q")
_FLOAT32_MAX = 3.4028235677973366e38  # the least value that rounds to infinity

_Serializer = Callable[[Any], bytes]


def _serialize_tensor(spec: TensorSpec | None) -> bytes:
    if spec is None:
        return bytes(_TENSOR.size)
    unused = (0,) * (MAX_RANK - len(spec.shape))
    return _TENSOR.pack(spec.dtype, len(spec.shape), *spec.shape, *unused, *spec.strides, *unused)


def _serialize_float(value: float) -> bytes:
    return struct.pack("<f4x", value * float("inf") if abs(value) >= _FLOAT32_MAX else value)


def _serialize_struct(kind: Any, values: Mapping[str, Any]) -> bytes:
    return b"".join([serialize(values[name]) for name, serialize in _serializers(kind)])


def _serializer(kind: Any) -> _Serializer:
    if is_dataclass(kind) and kind is not TensorSpec:
        return lambda value: _serialize_struct(kind, vars(value))
    special: dict[Any, _Serializer] = {TensorSpec: _serialize_tensor, float: _serialize_float}
    return special.get(kind) or struct.Struct("<q").pack


def _field_serializer(field: Field) -> _Serializer:
    item, count, size = _serializer(field.type), _serializer(int), WORD * _field_words(field)
    if not field.capacity:
        return item
    return lambda values: b"".join([count(len(values)), *map(item, values)]).ljust(size, b"\0")


_serializers: Callable[[Any], list[tuple[str, _Serializer]]] = cache(
    lambda kind: [(field.name, _field_serializer(field)) for field in layout(kind)]
)
