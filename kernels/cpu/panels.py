"""The torch reference of the formats that hold floats: from a weight to the bytes of its panels, and back.

Weights here are [matrices, parts, columns, depth]. The panels of a matrix's parts, SwiGLU's gate and up, alternate.
"""

import math

import torch
from torch.nn.functional import pad

from atb_py.kernels.cpu.memory import empty
from atb_py.kernels.schedule import TORCH_DTYPES
from atb_py.tiling.base.platform import ceil_div
from atb_py.tiling.base.spec import Shape
from atb_py.tiling.formats import ESCAPE_BYTES, PANEL, Format

_WORDS = {2: torch.int16, 4: torch.int32}
_LINE = 4 * PANEL


def by_parts(shape: Shape, parts: int) -> Shape:
    *matrices, rows, depth = shape
    return math.prod(matrices), parts, rows // parts, depth


def panel_count(shape: Shape) -> int:
    matrices, parts, columns, _ = shape
    return matrices * parts * ceil_div(columns, PANEL)


def pack(weight: torch.Tensor, format: Format) -> torch.Tensor:
    """For any but BFLOAT12, which a kernel writes."""
    padding = (0, -weight.shape[3] % format.step, 0, -weight.shape[2] % PANEL)
    values = pad(weight, padding) if any(padding) else weight
    return _lines(values, format.step).flatten()


def _lines(values: torch.Tensor, step: int) -> torch.Tensor:
    """[panels, steps, bytes]. What shares a lane moves as one word."""
    word = min(step * values.itemsize, 4)
    values = values.contiguous()
    words = (values.clone() if values.storage_offset() % step else values).view(_WORDS[word])
    columns = torch.unflatten(words, 2, (-1, PANEL)).permute(0, 2, 1, 4, 3)
    lines = empty(tuple(columns.shape), columns.dtype).copy_(columns)  # in huge pages, which cost less to touch
    return lines.view(torch.uint8).view(-1, values.shape[3] // step, PANEL * step * values.itemsize)


def unpack(data: torch.Tensor, format: Format, shape: Shape) -> torch.Tensor:
    """The weight of this shape, from a format that holds floats."""
    matrices, parts, columns, depth = shape
    if format.has_escapes:
        data, format = _expand(data, panel_count(shape), depth), Format.BFLOAT16
    words = data.view(_WORDS[format.step_bytes // PANEL]).view(matrices, ceil_div(columns, PANEL), parts, -1, PANEL)
    rows = words.permute(0, 2, 1, 4, 3).clone(memory_format=torch.contiguous_format).flatten(2, 3)
    return rows.view(TORCH_DTYPES[format.dtype])[:, :, :columns, :depth]


def compressed_size(data: torch.Tensor, panels: int, depth: int) -> int:
    """The bytes of BFLOAT12 that are in use."""
    size = Format.BFLOAT12.panel_bytes(depth)
    return panels * size + ESCAPE_BYTES * int(_header_field(data[: panels * size].view(panels, size), 2).sum())


def _header_field(panels: torch.Tensor, index: int) -> torch.Tensor:
    """Of PanelHeader's 32-bit words: 2 is the count of escapes, 3 the gap before the first, and 4 the exponent."""
    return panels.view(torch.int32)[:, index]


def _expand(data: torch.Tensor, count: int, depth: int) -> torch.Tensor:
    """BFLOAT12 as BFLOAT16, padded to whole steps."""
    size, header = Format.BFLOAT12.panel_bytes(depth), Format.BFLOAT12.header_bytes
    panels, escapes = data[: count * size].view(count, size), data[count * size :].view(-1, ESCAPE_BYTES)
    lines = panels[:, header:].view(count, -1, 3, _LINE)
    codes = _nibbles(lines[:, :, 0])
    high = (codes & 7) + _header_field(panels, 4).to(torch.uint8).view(-1, 1, 1, 1) | (codes & 8) << 4

    counts = _header_field(panels, 2).long()
    owners = torch.repeat_interleave(counts)
    gaps = escapes.view(torch.int32)[:, 0]
    before = gaps.cumsum(0) - gaps
    steps = _header_field(panels, 3)[owners] + before - before[(counts.cumsum(0) - counts)[owners]]
    high[owners, steps] = codes[owners, steps] | _nibbles(escapes[:, 4:]) << 4

    values = lines[:, :, 1:].short() | high.short() << 8
    return torch.unflatten(values.view(torch.int64), 3, (-1, 2, 2)).transpose(3, 4).flatten().view(torch.uint8)


def _nibbles(lines: torch.Tensor) -> torch.Tensor:
    return torch.stack([lines & 15, lines >> 4], -2)
