"""What the methods share: a module's tensors in, one quantized matrix out."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor

from atb_py.errors import AtbError, expect
from atb_py.kernels.coded import Coded, Codes, Coding
from atb_py.models.checkpoints.schemes import words
from atb_py.models.stored import FLOATS, Stored
from atb_py.tiling.base.platform import ceil_div, round_up
from atb_py.tiling.base.spec import DType, Shape
from atb_py.tiling.factors import Factor, Factors

Rows = Callable[[Tensor | None], Tensor]  # reads a matrix as rows of bytes, with its columns in that order, if any
_PACKED_SPAN = 32  # a group must be a multiple of this to stay packed


class Parts(dict[str, Stored]):
    """A module's tensors, by the last part of their names. Any that is not taken stays in the checkpoint."""

    def take(self, name: str, dtypes: Collection[torch.dtype], *shapes: Shape) -> Stored:
        """Without shapes, any matrix."""
        if name not in self:
            raise AtbError(f"the checkpoint has no tensor {name}")
        part = self.pop(name)
        expect(part.form in dtypes, name, " or ".join(map(str, dtypes)), part.form)
        valid = part.shape in shapes if shapes else len(part.shape) == 2 and all(part.shape)
        expect(valid, name, f"shape {list(shapes[0])}" if shapes else "a matrix", list(part.shape))
        return part

    def drop(self, *names: str) -> None:
        for name in names:
            self.pop(name, None)


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class Scheme(Settings):
    """A quantization_config. A field whose type has few values stands for a setting of which we compute only those."""

    def matrices(self, module: str, parts: Parts) -> dict[str, Stored]:
        """By the names that they take in the module. Most methods know only a `weight`."""
        return {"weight": matrix} if (matrix := self.matrix(module, parts)) else {}

    def matrix(self, module: str, parts: Parts) -> Stored | None:
        """None for a module that is not quantized."""
        raise NotImplementedError


@dataclass(frozen=True)
class Groups:
    """Which columns share a scale."""

    depth: int
    size: int
    members: Tensor | None = None  # each column's group, if the file says

    @classmethod
    def of(cls, depth: int, size: int | None, parts: Parts, name: str = "") -> "Groups":
        """No size, or -1, is the whole row. `name` is that of the members."""
        size = size if size and 0 < size < depth else depth
        if name not in parts:
            return cls(depth, size)
        members, count = parts.take(name, (torch.int32, torch.int64), (depth,)).tensor().long(), ceil_div(depth, size)
        low, high = map(int, members.aminmax())
        expect(0 <= low <= high < count, name, f"groups in [0, {count})", f"{low} to {high}")
        return cls(depth, size, None if members.equal(_in_order(depth, size)) else members.clone())

    @property
    def count(self) -> int:
        return ceil_div(self.depth, self.size)


def _in_order(depth: int, size: int) -> Tensor:
    return torch.arange(depth, device="cpu") // size


def grouped(
    name: str, codes: Codes, groups: Groups, data: Stored | Rows, scales: Stored, zeros: Stored | None = None
) -> Stored:
    """value = scale * (code's number - zero), from tensors that have a row for each output."""
    depth, members = groups.depth, groups.members
    span = round_up(depth, _PACKED_SPAN) if groups.count == 1 else groups.size
    order = None if members is None else members.argsort(stable=True)
    if members is not None and not members[order].equal(_in_order(depth, groups.size)):
        scales, zeros = _for_each_column(scales, members), zeros and _for_each_column(zeros, members)
        return replace(
            grouped(name, codes, Groups(depth, 1), data, scales, zeros), widened="their groups differ in size"
        )
    zero_points = Factor(DType.of(zeros.form), span) if zeros else Factor()
    coding = Coding(codes, Factors(Factor(DType.of(scales.form), span), fine_mins=zero_points))

    def read() -> Coded:
        rows = words.reordered(data.tensor(), codes.bits, order) if isinstance(data, Stored) else data(order)
        rows = rows[:, : codes.row_bytes(depth)]
        return Coded(coding, depth, rows, scales.tensor(), fine_mins=zeros.tensor() if zeros else None).check(name)

    stored = Stored((scales.shape[0], depth), coding, read, order)
    return stored.widen(f"their groups are no multiple of {_PACKED_SPAN}") if span % _PACKED_SPAN else stored


def _for_each_column(factor: Stored, members: Tensor) -> Stored:
    return factor.map_rows((factor.shape[0], len(members)), lambda tensor: tensor[:, members])


def changed(part: Stored, shape: Shape, dtype: torch.dtype, change: Callable[[Tensor], Tensor]) -> Stored:
    return Stored(shape, dtype, lambda: change(part.tensor()))


def as_bytes(part: Stored) -> Stored:
    assert isinstance(part.form, torch.dtype)
    rows, count = part.shape
    return changed(part, (rows, count * part.form.itemsize), torch.uint8, lambda t: t.contiguous().view(torch.uint8))


def transposed(part: Stored) -> Stored:
    return part.map_rows(part.shape[::-1], lambda tensor: tensor.T.contiguous())


def integer_codes(bits: int, *, centred: bool) -> Codes:
    """Unsigned codes. Where no zero points are needed, the middle one stands for 0."""
    first = -(1 << bits - 1) if centred else 0
    return Codes.in_order(range(first, first + (1 << bits)))


def take_scales(
    parts: Parts, name: str, rows: int, groups: Groups, block_rows: int | None, dtypes: Collection[torch.dtype] = FLOATS
) -> Stored:
    """Factors with a row for each output, from those of blocks of `block_rows`, or from one for all."""
    block = min(block_rows or rows, rows)
    shape = (ceil_div(rows, block), groups.count)
    spellings = [shape, *([shape[:1]] if groups.count == 1 else []), *([()] if shape == (1, 1) else [])]

    def spread(factors: Tensor) -> Tensor:
        return factors.reshape(shape)[:, None].expand(-1, block, -1).flatten(0, 1)[:rows].contiguous()

    return parts.take(name, dtypes, *spellings).map_rows((rows, groups.count), spread)
