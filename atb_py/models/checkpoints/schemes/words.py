"""Codes of 4 or 8 bits that fill words from the low end. Where `order` is given, code k is the file's order[k]."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from atb_py.kernels.devices import backend_for
from atb_py.tiling.base.platform import ceil_div
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.linear.transpose_codes import TransposeCodesTiling


def unpacked(words: Tensor, bits: int) -> Tensor:
    """A uint8 for each code, along the last axis."""
    data = words.contiguous().view(torch.uint8)
    if bits == 8:
        return data
    pairs = data.to(torch.int16)
    return ((pairs | pairs << 4) & 0x0F0F).view(torch.uint8)


def from_columns(words: Tensor, bits: int, order: Tensor | None) -> Tensor:
    """Rows of bytes, from int32 [K / n, N], whose words each hold n codes of a column."""
    count = 32 // bits
    codes = torch.arange(len(words) * count, device="cpu") if order is None else order
    return _transposed(words, bits, codes // count, codes % count, [0])


def from_rows(words: Tensor, bits: int, places: Sequence[int], order: Tensor | None = None) -> Tensor:
    """Rows of bytes, from int32 [K, N / n], whose words each hold n codes of a row: that of column c at places[c]."""
    rows = torch.arange(len(words), device="cpu") if order is None else order
    return _transposed(words, bits, rows, torch.zeros_like(rows), places)


def reordered(data: Tensor, bits: int, order: Tensor | None) -> Tensor:
    """Rows of bytes, from others. Transposed, a code's place is a row, which is cheap to choose."""
    if order is None:
        return data
    places, whole = range(32 // bits), pad(data, (0, -data.shape[1] % 4)) if data.shape[1] % 4 else data
    columns = from_rows(whole.view(torch.int32), bits, places)
    return from_rows(columns.view(torch.int32), bits, places, order)[: len(data)]


def _transposed(words: Tensor, bits: int, rows: Tensor, places: Tensor, fields: Sequence[int]) -> Tensor:
    backend = backend_for(torch.device("cpu"))
    tensors = {
        "words": words.cpu().contiguous(),
        "picks": torch.stack([rows, places * bits], 1).int().cpu(),
        "fields": torch.tensor(fields, dtype=torch.int32, device="cpu") * bits,
        "out": backend.empty((words.shape[1] * len(fields), ceil_div(len(rows) * bits, 32)), torch.int32),
    }
    specs = {name: TensorSpec(tensor.shape, tensor.dtype) for name, tensor in tensors.items()}
    tiling = TransposeCodesTiling(
        words=specs["words"], picks=specs["picks"], fields=specs["fields"], out=specs["out"], bits=bits
    )
    backend.launch_once(tiling, **tensors)
    return tensors["out"].view(torch.uint8)
