"""AWQ: words that run along the rows of the transposed matrix, with the even columns first."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import torch
from pydantic import AliasChoices, BeforeValidator, Field

from atb_py.models.checkpoints.schemes import words
from atb_py.models.checkpoints.schemes.gptq import Bits, GroupSize, word_matrix
from atb_py.models.checkpoints.schemes.scheme import Groups, Parts, Scheme
from atb_py.models.stored import Stored

_PLACES = {4: (0, 4, 1, 5, 2, 6, 3, 7), 8: (0, 2, 1, 3)}  # of each column's code in its word

_Layout = Annotated[Literal["gemm"], BeforeValidator(lambda name: str(name).lower())]


class Awq(Scheme):
    bits: Bits = Field(4, validation_alias=AliasChoices("bits", "w_bit"))
    group_size: GroupSize = Field(128, validation_alias=AliasChoices("group_size", "q_group_size"))
    zero_point: bool = True
    version: _Layout | None = None
    format: _Layout | None = None
    checkpoint_format: _Layout | None = None
    rotation: None = None
    meta: dict[str, Any] | None = None

    @property
    def _places(self) -> Sequence[int]:
        """AWQ itself has only 4 bits. GPT-QModel leaves codes of 8 in order, and vLLM reads them interleaved."""
        in_order = self.bits == 8 and "gptqmodel" in str((self.meta or {}).get("quantizer"))
        return range(4) if in_order else _PLACES[self.bits]

    def matrix(self, module: str, parts: Parts) -> Stored | None:
        if "qweight" not in parts:
            return None
        bits, places, qweight = self.bits, self._places, parts.take("qweight", [torch.int32])
        depth, rows = qweight.shape[0], qweight.shape[1] * len(places)

        def read(order: torch.Tensor | None) -> torch.Tensor:
            return words.from_rows(qweight.tensor(), bits, places, order)

        def unpack(zeros: torch.Tensor) -> torch.Tensor:
            return words.unpacked(zeros, bits).view(len(zeros), -1, len(places))[..., list(places)].flatten(1)

        has_zeros = self.zero_point or "qzeros" in parts
        groups = Groups.of(depth, self.group_size, parts)
        return word_matrix(module, parts, bits, groups, rows, read, unpack if has_zeros else None)
