"""GPTQ: words that run down the columns of the transposed matrix."""

from collections.abc import Callable
from typing import Annotated, Literal

import torch
from pydantic import AfterValidator, PositiveInt

from atb_py.errors import expect
from atb_py.models.checkpoints.patterns import checked, matches
from atb_py.models.checkpoints.schemes import words
from atb_py.models.checkpoints.schemes.scheme import (
    Groups,
    Parts,
    Rows,
    Scheme,
    Settings,
    changed,
    grouped,
    integer_codes,
    transposed,
)
from atb_py.models.stored import FLOATS, Stored
from atb_py.tiling.base.platform import ceil_div

Bits = Literal[4, 8]
GroupSize = PositiveInt | Literal[-1]

_Format = Literal["gptq", "gptq_v2"]
_Pattern = Annotated[str, AfterValidator(lambda text: checked(text.removeprefix("+:")))]
_ONES = {4: 0x11111111, 8: 0x01010101}


class _Override(Settings):
    bits: Bits | None = None
    group_size: GroupSize | None = None


class Gptq(Scheme):
    bits: Bits
    group_size: GroupSize = 128
    desc_act: bool = False
    static_groups: bool = False
    checkpoint_format: _Format | None = None
    format: _Format | None = None
    dynamic: dict[_Pattern, _Override | bool] | None = None  # one that begins with "-:" matches no module
    pack_dtype: Literal["int32"] | None = None
    is_marlin_format: Literal[False] | None = None
    rotation: None = None
    adapter: None = None

    def matrix(self, module: str, parts: Parts) -> Stored | None:
        if "qweight" not in parts:
            return None
        bits, size = self._settings(module)
        qweight = parts.take("qweight", [torch.int32])
        depth, rows = qweight.shape[0] * 32 // bits, qweight.shape[1]
        ordered = self.desc_act and not self.static_groups and 0 < size < depth
        expect("g_idx" in parts or not ordered, "g_idx", "a tensor, as desc_act is true", "none")
        groups = Groups.of(depth, size, parts, "g_idx")
        # The first format stores each word of zero points less a one in every place, borrows and all.
        bias = 0 if (self.checkpoint_format or self.format) == "gptq_v2" else _ONES[bits]

        def read(order: torch.Tensor | None) -> torch.Tensor:
            return words.from_columns(qweight.tensor(), bits, order)

        def unpack(zeros: torch.Tensor) -> torch.Tensor:
            return words.unpacked(zeros + bias, bits)[:, :rows]

        return word_matrix(module, parts, bits, groups, rows, read, unpack)

    def _settings(self, module: str) -> tuple[int, int]:
        for pattern, override in (self.dynamic or {}).items():
            if matches(pattern, module) and isinstance(override, _Override):
                return override.bits or self.bits, override.group_size or self.group_size
        return self.bits, self.group_size


def word_matrix(
    module: str,
    parts: Parts,
    bits: int,
    groups: Groups,
    rows: int,
    data: Rows,
    unpack: Callable[[torch.Tensor], torch.Tensor] | None,
) -> Stored:
    """With the factors of GPTQ and AWQ, which have a row for each group. `unpack` is None without zero points."""
    scales, zeros = parts.take("scales", FLOATS, (groups.count, rows)), None
    if unpack:
        packed = parts.take("qzeros", [torch.int32], (groups.count, ceil_div(rows * bits, 32)))
        # Symmetric files have zero points too, and a product is faster without. Others mostly show it at once.
        if any((unpack(some) != 1 << bits - 1).any() for some in (packed.tensor()[:1], packed.tensor())):
            zeros = transposed(changed(packed, scales.shape, torch.uint8, unpack))
    return grouped(module, integer_codes(bits, centred=zeros is None), groups, data, transposed(scales), zeros)
