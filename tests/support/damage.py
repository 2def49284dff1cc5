"""Random changes to a model's files that keep enough of their structure to get past the first check."""

import json
import math
import struct
from copy import deepcopy

import gguf

from atb_py.models.checkpoints.gguf.model import local_header

ENDLESS = r"(.|\w|\S)*\d\d$"  # a pattern that backtracks

_NUMBERS = [0, 1, -1, 2, 3, 7, 32, 33, 5000, 10**6, 10**9, 2**31, 2**63 - 1, 0.5, -0.5, 1e-45, 1e38, math.inf, math.nan]
_WORDS = ["", "a", "false", "8", "a\nb", "\0", "x" * 5000, "(", "a{9999999999}", ENDLESS, f"re:{ENDLESS}", "~\0"]
_ONLY_IN_JSON = [None, {}, {"a": 1}, [[]], [None], 2**64, 10**400, 1e308, 5e-324, "\ud800"]
_DTYPES = {
    "F16": 2,
    "BF16": 2,
    "F32": 4,
    "F64": 8,
    "F8_E4M3": 1,
    "F8_E5M2": 1,
    "F8_E8M0": 1,
    "C64": 8,
    "BOOL": 1,
    **{f"{sign}{8 * size}": size for sign in "IU" for size in (1, 2, 4, 8)},
}
_NAME_PARTS = [
    "weight",
    "bias",
    "qweight",
    "qzeros",
    "scales",
    "g_idx",
    "weight_scale",
    "weight_g_idx",
    "0",
    "9" * 5000,
]


def odd_value(pick, old):
    """Half of the time it is near the old one, as those are the hardest to refuse."""
    if pick.random() < 0.5:
        if isinstance(old, bool):
            return not old
        if isinstance(old, int | float) and abs(old) < 2**60:
            return pick.choice([old + 1, old - 1, old * 2, old // 2, float(old), [old], [old, old]])
        if isinstance(old, list) and old:
            at = pick.randrange(len(old))
            return pick.choice([old[1:], old * 2, old[::-1], [*old[:at], odd_value(pick, old[at]), *old[at + 1 :]]])
    return pick.choice([*_NUMBERS, *_NUMBERS, *_WORDS, True, False, [], [1, 2], ["a"]])


def damage_json(pick, path, further):
    """`further` has keys that the file may lack, each with some values that make sense."""
    content = json.loads(path.read_text())
    for _ in range(pick.choice([1, 1, 2, 3])):
        owner = content
        while (inner := [x for x in owner.values() if isinstance(x, dict)]) and pick.random() < 0.4:
            owner = pick.choice(inner)
        key = pick.choice([*owner, *further])
        way = pick.randrange(10)
        if key in further and way < 6:
            owner[key] = deepcopy(pick.choice(further[key]))
        elif way == 6:
            owner[pick.choice(_WORDS)] = owner.pop(key, {})
        elif way == 7:
            owner[key] = pick.choice([*deepcopy(_ONLY_IN_JSON), json.loads("[" * 600 + "]" * 600)])
        elif way == 8:
            owner.pop(key, None)
        else:
            owner[key] = odd_value(pick, owner.get(key))
    path.write_text(json.dumps(content))


def damage_bytes(pick, path, end):
    """Within the first `end`."""
    data = bytearray(path.read_bytes())
    at, size = pick.randrange(end), pick.choice([1, 1, 4, 8])
    number = pick.choice([0, 1, 8, 9, 1 << 8 * size - 1, (1 << 8 * size) - 1, pick.randrange(256)])
    data[at : at + pick.choice([size] * 8 + [0, len(data)])] = number.to_bytes(size, "little")
    path.write_bytes(data)


def _odd_shape(pick, shape):
    at = pick.randrange(len(shape) or 1)
    size = (*shape, 1)[at]
    resized = [[*shape[:at], new, *shape[at + 1 :]] for new in (0, 1, size + 1, size // 2, size * 2)]
    return pick.choice([*resized, shape[::-1], shape[1:], [1, *shape], [*shape, 1], [math.prod(shape)], [0, 2**63]])


def _odd_name(pick, name, others):
    parts = name.split(".")
    parts[pick.choice([-1, pick.randrange(len(parts))])] = pick.choice([*_NAME_PARTS, *pick.choice(others).split(".")])
    return pick.choice([".".join(parts)] * 4 + [f"model.{name}", f"{name}\n", ""])


def _damage_tensors(pick, tensors, kinds):
    """A tensor is its kind, its shape and its bytes, which are later repeated or cut to fit."""
    for _ in range(min(pick.choice([1, 1, 2]), len(tensors))):
        name = pick.choice(list(tensors))
        (kind, shape, data), way = tensors[name], pick.randrange(8)
        if way < 2:
            tensors[name] = pick.choice(kinds), shape, data
        elif way < 4:
            tensors[name] = kind, _odd_shape(pick, shape), data
        elif way == 4:
            tensors[name] = (
                kind,
                shape,
                pick.choice([b"\0", b"\xff", b"\x7f", data[::-1], data[4:], b"\1\0\0\0" + data]),
            )
        elif way == 5:
            tensors[_odd_name(pick, name, list(tensors))] = pick.choice(kinds), shape, data
        elif way == 6:
            tensors[_odd_name(pick, name, list(tensors))] = tensors.pop(name)
        else:
            del tensors[name]


def _fitted(data, size):
    return (data * (size // len(data) + 1))[:size] if data else bytes(size)


def damage_safetensors(pick, path):
    whole = path.read_bytes()
    base = 8 + int.from_bytes(whole[:8], "little")
    if pick.random() < 0.1:
        return damage_bytes(pick, path, base)
    header, body = json.loads(whole[8:base]), whole[base:]
    header.pop("__metadata__", None)
    tensors = {name: (x["dtype"], x["shape"], body[slice(*x["data_offsets"])]) for name, x in header.items()}
    _damage_tensors(pick, tensors, list(_DTYPES))
    header, body = {}, bytearray()
    for name, (kind, shape, data) in tensors.items():
        size = math.prod(shape) * _DTYPES[kind] if max(shape, default=0) < 2**31 else 0
        header[name] = {"dtype": kind, "shape": shape, "data_offsets": [len(body), len(body) + size]}
        body += _fitted(data, size)
    return path.write_bytes(_string(json.dumps(header)) + body)


def damage_gguf(pick, path, prefix="", further=()):
    """Its keys that begin with `prefix`, or else anything. The gguf package would not write most of this."""
    header, whole = local_header(path), path.read_bytes()
    metadata, entries = dict(header.metadata), header.entries
    tensors = {name: (x.kind, list(x.shape), whole[x.start : x.end]) for name, x in entries.items()}
    if not prefix and pick.random() < 0.3:
        return damage_bytes(pick, path, min(x.start for x in entries.values()))
    if not prefix:
        _damage_tensors(pick, tensors, [kind.name for kind in gguf.GGML_QUANT_SIZES])
    for _ in range(pick.choice([1, 1, 2]) if prefix else 0):
        key = pick.choice([key for key in metadata if key.startswith(prefix)] + [prefix + key for key in further])
        metadata[key] = odd_value(pick, metadata.get(key))
        if pick.random() < 0.15:
            del metadata[key]
    start = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(metadata))
    start += b"".join(_string(key) + b"".join(_typed(value)) for key, value in metadata.items())
    body = bytearray()
    for name, (kind, shape, data) in tensors.items():
        number, shape = gguf.GGMLQuantizationType[kind], [min(size, 2**63) for size in shape]
        block, block_bytes = gguf.GGML_QUANT_SIZES[number]
        start += _string(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], number, len(body))
        body += _fitted(data, min(math.prod(shape) // block * block_bytes, 1 << 20))
        body += bytes(-len(body) % 32)
    return path.write_bytes(start + bytes(-len(start) % 32) + body)


def _string(text):
    return struct.pack("<Q", len(data := text.encode())) + data


def _typed(value):
    """GGUF's number for its type, and its bytes. An array has the type of its first item."""
    if isinstance(value, list):
        items = [_typed(item) for item in value]
        count = (items[0][0] if items else bytes(4)) + struct.pack("<Q", len(items))
        return struct.pack("<I", 9), count + b"".join(data for _, data in items)
    if isinstance(value, str):
        return struct.pack("<I", 8), _string(value)
    number, code = {bool: (7, "?"), int: (11, "q"), float: (12, "d")}[type(value)]
    return struct.pack("<I", number), struct.pack(f"<{code}", value)
