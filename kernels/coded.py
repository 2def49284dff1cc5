"""A quantized weight as a file holds it: small codes, and the factors that turn them into values.

A kind of file only declares where its bits lie. Packing moves them from there, so nothing is quantized twice.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch

from atb_py.errors import expect
from atb_py.tiling.base.spec import Shape
from atb_py.tiling.factors import Factors

_SLICE = 1 << 20  # values that are widened at once


@dataclass(frozen=True)
class Codes:
    """A row is a run of blocks. The bits of a block are numbered from the lowest of its first byte.

    There are 2 to 8 bits to a code. `numbers` are consecutive integers, any 16 of int8, or those of int8 or of e4m3.
    """

    places: tuple[tuple[int, ...], ...]  # for each code of a block, its bits, the lowest first
    block_bytes: int
    numbers: tuple[float, ...]  # that the codes stand for

    @classmethod
    def in_order(cls, numbers: Sequence[float]) -> Self:
        """Codes that follow one another, from the low end of each byte or little-endian word."""
        bits = len(numbers).bit_length() - 1
        return cls(tuple(tuple(range(k * bits, (k + 1) * bits)) for k in range(8)), bits, tuple(numbers))

    @property
    def bits(self) -> int:
        return len(self.places[0])

    def row_bytes(self, depth: int) -> int:
        return -(-depth * self.block_bytes // len(self.places))


INT8_NUMBERS = (*range(128), *range(-128, 0))
# Its two NaNs are one object, so that the tuple equals itself.
E4M3_NUMBERS = tuple(
    number if number == number else torch.nan
    for number in torch.arange(256, dtype=torch.uint8, device="cpu").view(torch.float8_e4m3fn).tolist()
)


@dataclass(frozen=True)
class Coding:
    """All that a file's header tells of a weight, but for its shape."""

    codes: Codes
    factors: Factors


@dataclass(frozen=True)
class Coded:
    """Every tensor is [..., rows, n], and may be a view of the file."""

    coding: Coding
    depth: int
    data: torch.Tensor  # uint8
    scales: torch.Tensor
    fine_scales: torch.Tensor | None = None
    mins: torch.Tensor | None = None
    fine_mins: torch.Tensor | None = None

    @property
    def shape(self) -> Shape:
        return *self.data.shape[:-1], self.depth

    @property
    def factors(self) -> tuple[torch.Tensor | None, ...]:
        return self.scales, self.fine_scales, self.mins, self.fine_mins

    def _tensors(self) -> dict[str, torch.Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, torch.Tensor)}

    def map_rows(self, change: Callable[[torch.Tensor], torch.Tensor]) -> Self:
        """For a change to any axes but the last. Rows of zeros stand for zeros."""
        return replace(self, **{name: change(tensor) for name, tensor in self._tensors().items()})  # type: ignore[arg-type]

    @classmethod
    def cat(cls, weights: Sequence[Self]) -> Self:
        """Of one coding and one depth, along their first axis."""
        joined = {name: torch.cat([getattr(weight, name) for weight in weights]) for name in weights[0]._tensors()}
        return replace(weights[0], **joined)  # type: ignore[arg-type]

    def dequantized(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """The reference. It goes by slices, so that a large weight is never whole in fp32."""
        flat = self.map_rows(lambda tensor: tensor.flatten(0, -2))
        out, step = flat.data.new_empty(flat.shape, dtype=dtype), max(_SLICE // max(self.depth, 1), 1)
        for first in range(0, len(out), step):
            out[first : first + step] = flat.map_rows(lambda tensor, i=first: tensor[i : i + step])._values()  # type: ignore[misc]
        return out.view(self.shape)

    def _values(self) -> torch.Tensor:
        scales, mins = self.multiplied_out(1)
        numbers = torch.tensor(self.coding.codes.numbers, dtype=torch.float32, device=scales.device)
        values = scales * numbers[self.codes()]
        return values if mins is None else values - mins

    def multiplied_out(self, span: int) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Of a matrix: the fp32 scale of each so many values, and what is taken from them, if anything."""
        count = -(-self.depth // span)
        scales, fine_scales, mins, fine_mins = (
            None if tensor is None else tensor.float().repeat_interleave(-(-factor.span // span), 1)[:, :count]
            for tensor, factor in zip(self.factors, self.coding.factors.all, strict=True)
        )
        assert scales is not None
        scales = scales if fine_scales is None else scales * fine_scales
        return scales, mins if fine_mins is None else (scales if mins is None else mins) * fine_mins

    def codes(self) -> torch.Tensor:
        """Of a matrix, one integer for each value."""
        codes = self.coding.codes
        data = torch.nn.functional.pad(self.data, (0, -self.data.shape[1] % codes.block_bytes))
        blocks, places = data.unflatten(1, (-1, codes.block_bytes)), torch.tensor(codes.places, device=data.device)
        bits = ((blocks[..., place // 8] >> (place % 8).byte() & 1) << i for i, place in enumerate(places.T))
        return torch.stack(list(bits)).sum(0).flatten(1)[:, : self.depth]

    def check(self, name: str) -> Self:
        """A kernel trusts these shapes."""
        rows = self.shape[:-1]
        size = self.coding.codes.row_bytes(self.depth)
        expect(self.data.shape[-1] == size, name, f"{size} bytes of codes in a row", self.data.shape[-1])
        for tensor, factor in zip(self.factors, self.coding.factors.all, strict=True):
            wanted = f"{factor.dtype} {[*rows, factor.count(self.depth)]}" if factor else "none"
            found = "none" if tensor is None else f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"
            expect(found == wanted, name, f"scales or offsets of {wanted}", found)
        return self
