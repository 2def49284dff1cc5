"""A checkpoint's tensor before it is read: floats, or the codes of a quantized matrix."""

import math
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from atb_py.errors import expect
from atb_py.kernels.coded import Coded, Coding
from atb_py.tiling.base.spec import Shape

FLOATS = (torch.float32, torch.float16, torch.bfloat16)  # that kernels read

Values = torch.Tensor | Coded
# Told how many tensors have been read, and how many there are.
Progress = Callable[[int, int], None]

# Tables that older tools saved, and that follow from the config.
_BUFFER = re.compile(r"rotary_emb\.|\.(position_ids|masked_bias|causal_mask)$")


@dataclass(frozen=True, eq=False)
class Stored:
    shape: Shape
    form: torch.dtype | Coding
    read: Callable[[], Values]
    order: torch.Tensor | None = None  # of codes whose columns are sorted: the input that each column takes
    widened: str = ""  # why these floats were made from codes
    transpose: "Stored | None" = field(default=None, kw_only=True)  # if these were made from that, which may be codes

    @property
    def is_quantized(self) -> bool:
        return isinstance(self.form, Coding) or bool(self.widened)

    @property
    def is_plain(self) -> bool:
        """Floats that need no scale."""
        return isinstance(self.form, torch.dtype) and self.form.is_floating_point and self.form.itemsize > 1

    def tensor(self) -> torch.Tensor:
        """Codes give their values."""
        values = self.read()
        if isinstance(values, torch.Tensor):
            return values
        return values.dequantized() if self.order is None else values.dequantized()[..., self.order.argsort()]

    def check(self, name: str, shape: Shape) -> None:
        """That it can be a weight of this shape."""
        usable = self.is_plain or self.is_quantized
        expect(usable, name, "floats of 16 bits or more, or a quantization_config that covers it", self.form)
        expect(self.shape == shape, name, f"shape {list(shape)}, as the config has it", list(self.shape))

    def coded(self) -> Coded:
        values = self.read()
        assert isinstance(values, Coded)
        return values

    def widen(self, reason: str) -> "Stored":
        """Floats stay as they are."""
        return Stored(self.shape, torch.float32, self.tensor, widened=reason) if isinstance(self.form, Coding) else self

    def transposed(self) -> "Stored":
        """With the last two axes swapped. Codes become floats, but swapping those again gives the codes back."""
        if self.transpose:
            return self.transpose
        floats, (*matrices, rows, depth) = self.widen("they are read transposed"), self.shape
        shape = (*matrices, depth, rows)
        return Stored(shape, floats.form, lambda: self.tensor().mT, widened=floats.widened, transpose=self)

    def map_rows(self, shape: Shape, change: Callable[[torch.Tensor], torch.Tensor]) -> "Stored":
        """Of codes, `change` must leave the last axis alone."""

        def read() -> Values:
            values = self.read()
            return values.map_rows(change) if isinstance(values, Coded) else change(values)

        return replace(self, shape=shape, read=read, transpose=None)

    def columns(self, first: int, count: int) -> "Stored":
        """Codes can be cut only between their blocks and groups."""
        depth, shape = self.shape[-1], (*self.shape[:-1], count)
        if not isinstance(self.form, Coding):
            return replace(self, shape=shape, read=lambda: self.tensor()[..., first : first + count], transpose=None)
        spans = [factor.span for factor in self.form.factors.all if factor and factor.span < depth]
        if self.order is not None or math.gcd(first, count) % math.lcm(len(self.form.codes.places), *spans):
            return self.widen("tensor parallelism cuts through their groups").columns(first, count)
        return replace(self, shape=shape, read=lambda: _columns(self.coded(), first, count))


class Tensors(dict[str, Stored]):
    """A model's tensors, under transformers' names."""


def are_tied(head: Stored | None, embedding: Stored | None) -> bool:
    """A config may say "tied" over a head that was trained apart. As in transformers, the tensors decide."""
    if not head or not embedding:
        return True
    comparable = all(one.is_plain and not one.is_quantized for one in (head, embedding))
    return comparable and torch.equal(head.tensor(), embedding.tensor())


def is_idle(name: str, tensors: Mapping[str, Stored]) -> bool:
    """Whether a model loses nothing without it. AutoGPTQ gives every matrix a bias, of zeros where it had none."""
    matrix = tensors.get(name.removesuffix(".bias") + ".weight")
    if name.endswith(".bias") and matrix and matrix.is_quantized and tensors[name].is_plain:
        return not tensors[name].tensor().any()
    return bool(_BUFFER.search(name))


def warn_of_left_out(names: Sequence[str]) -> None:
    if names:
        warnings.warn(f"atb-py leaves out {len(names)} tensors of the checkpoint, such as {names[0]!r}", stacklevel=3)


def counted(tensors: Tensors, progress: Progress) -> Tensors:
    """The same tensors, which report when they are read."""
    done = set[Stored]()

    def read(stored: Stored) -> Values:
        done.add(stored)
        progress(len(done), len(distinct))
        return stored.read()

    distinct = {stored: replace(stored, read=partial(read, stored)) for stored in tensors.values()}
    return Tensors({name: distinct[stored] for name, stored in tensors.items()})


def order_name(weight: str) -> str:
    """Of the constant that tells which input each column of that weight takes, if its columns are sorted."""
    return f"{weight}.order"


def join(pieces: Sequence[Stored], axis: int) -> Stored:
    """Experts' matrices, along any axis but the last."""
    if any(piece.order is not None for piece in pieces):
        pieces = [piece.widen("each expert has its own activation order") for piece in pieces]
    if len({piece.form for piece in pieces}) > 1:
        pieces = [piece.widen("the experts of a layer differ in kind") for piece in pieces]
    first = pieces[0]

    def read() -> Values:
        if not isinstance(first.form, Coding):
            return torch.cat([piece.tensor() for piece in pieces], axis)
        parts = [piece.coded() for piece in pieces]
        tensors = zip(*((part.data, *part.factors) for part in parts), strict=True)
        data, scales, *others = (None if same[0] is None else torch.cat(same, axis) for same in tensors)
        assert data is not None
        assert scales is not None
        return Coded(first.form, first.shape[-1], data, scales, *others)

    shape = (*first.shape[:axis], sum(piece.shape[axis] for piece in pieces), *first.shape[axis + 1 :])
    return Stored(shape, first.form, read, widened=max(piece.widened for piece in pieces))


def _columns(coded: Coded, first: int, count: int) -> Coded:
    codes = coded.coding.codes
    data = coded.data.narrow(-1, codes.row_bytes(first), codes.row_bytes(count))
    scales, *others = (
        None if tensor is None else tensor.narrow(-1, first // factor.span, factor.count(count))
        for tensor, factor in zip(coded.factors, coded.coding.factors.all, strict=True)
    )
    assert scales is not None
    return Coded(coded.coding, count, data, scales, *others)
