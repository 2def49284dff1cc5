"""The start of a GGUF file: its metadata, and where its tensors lie.

gguf's own reader takes seconds over a vocabulary, believes any count, and needs the whole file. This one reads a
stream, so it can judge a download by its first megabytes.
"""

import math
import reprlib
import struct
from collections.abc import Iterable
from dataclasses import dataclass, replace
from types import ModuleType
from typing import IO, Any, TypeVar

from atb_py.errors import AtbError, expect
from atb_py.models.checkpoints.files import check_tensor_name
from atb_py.tiling.base.platform import round_up
from atb_py.tiling.base.spec import Shape

_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))  # as struct spells them
_STRING, _ARRAY = 8, 9

# Far above any real model's, and low enough that nothing is slow to refuse.
_MAX_BYTES = 256 << 20
_MAX_ENTRIES = 1 << 16
_MAX_ITEMS = 1 << 22

T = TypeVar("T")


def library() -> ModuleType:
    try:
        import gguf
    except ImportError:
        raise AtbError('GGUF files need the gguf package: pip install "atb-py[gguf]"') from None
    return gguf


@dataclass(frozen=True)
class Entry:
    kind: str
    shape: Shape  # in torch's order
    start: int
    row_bytes: int

    @property
    def end(self) -> int:
        return self.start + math.prod(self.shape[:-1]) * self.row_bytes


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    entries: dict[str, Entry]


def read_header(stream: IO[bytes], size: int) -> Header:
    reader = _Reader(stream, size)
    expect((magic := reader.take(4)) == b"GGUF", "its first bytes", "b'GGUF'", magic)
    expect((version := reader.number("I")) in (2, 3), "GGUF version", "2 or 3, little-endian", version)
    tensors, keys = reader.count("tensors", _MAX_ENTRIES), reader.count("metadata keys", _MAX_ENTRIES)
    metadata = _unique((reader.string(), reader.value(reader.number("I"))) for _ in range(keys))
    entries = _unique(reader.entry() for _ in range(tensors))
    alignment = metadata.get("general.alignment", 32)
    valid = type(alignment) is int and alignment > 0 and alignment.bit_count() == 1
    expect(valid, "general.alignment", "a power of two", reprlib.repr(alignment))
    base = round_up(reader.position, alignment)
    entries = {name: replace(entry, start=base + entry.start) for name, entry in entries.items()}
    _check_places(entries, alignment, size)
    return Header(metadata, entries)


def _unique(pairs: Iterable[tuple[str, T]]) -> dict[str, T]:
    found: dict[str, T] = {}
    for name, value in pairs:
        if name in found:
            raise AtbError(f"damaged: has {reprlib.repr(name)} twice")
        found[name] = value
    return found


def _check_places(entries: dict[str, Entry], alignment: int, size: int) -> None:
    end = 0
    for name, entry in sorted(entries.items(), key=lambda pair: pair[1].start):
        if entry.end > size:
            raise AtbError(f"damaged or truncated: {name!r} ends at byte {entry.end}, and the file at {size}")
        if entry.start < end or entry.start % alignment:
            raise AtbError(f"damaged: {name!r} overlaps another tensor or is not aligned, at byte {entry.start}")
        end = entry.end


class _Reader:
    def __init__(self, stream: IO[bytes], size: int) -> None:
        self._read, self._end, self.position = stream.read, min(size, _MAX_BYTES), 0

    def take(self, count: int) -> bytes:
        self.position += count
        if self.position > self._end or len(data := self._read(count)) < count:
            raise AtbError(f"damaged or truncated: its header runs to byte {self.position}, of at most {self._end}")
        return data

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(code)))[0]

    def count(self, things: str, most: int) -> int:
        count: int = self.number("Q")
        expect(count <= most, f"damaged: the count of {things}", f"at most {most}", count)
        return count

    def string(self) -> str:
        # Some vocabularies hold a few tokens that are not UTF-8.
        return self.take(int.from_bytes(self.take(8), "little")).decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind != _ARRAY:
            return self._values(kind, 1)[0]
        return self._values(self.number("I"), self.count("an array's items", _MAX_ITEMS))

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return [self.string() for _ in range(count)]
        expect(kind in _SCALARS, "damaged: the type of a value", "a number or a string", f"type {kind}")
        layout = struct.Struct(f"<{count}{_SCALARS[kind]}")
        return list(layout.unpack(self.take(layout.size)))

    def entry(self) -> tuple[str, Entry]:
        name, rank = self.string(), self.number("I")
        check_tensor_name(name)
        shown, gguf = repr(name), library()
        expect(1 <= rank <= 4, shown, "1 to 4 dimensions", rank)
        shape = tuple(reversed([self.number("Q") for _ in range(rank)]))
        number, start = self.number("I"), self.number("Q")
        expect(number in gguf.GGML_QUANT_SIZES, shown, "a kind that the gguf package knows", f"kind {number}")
        kind, (block, block_bytes) = gguf.GGMLQuantizationType(number).name, gguf.GGML_QUANT_SIZES[number]
        expect(all(shape) and shape[-1] % block == 0, shown, f"rows of whole {kind} blocks of {block}", list(shape))
        return name, Entry(kind, shape, start, shape[-1] // block * block_bytes)
