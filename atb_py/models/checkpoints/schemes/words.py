"""Codes of 4 or 8 bits that fill words from the low end."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

# Of each field of twice that many bits, the lower half.
_LOWER_HALVES = {16: 0x0000FFFF, 8: 0x00FF00FF, 4: 0x0F0F0F0F}


def unpacked(words: Tensor, bits: int) -> Tensor:
    """A uint8 for each code, along the last axis."""
    data = words.contiguous().view(torch.uint8)
    if bits == 8:
        return data
    pairs = data.to(torch.int16)
    return ((pairs | pairs << 4) & 0x0F0F).view(torch.uint8)


def reordered(data: Tensor, bits: int, order: Tensor) -> Tensor:
    """The bytes of rows whose k-th code is the order[k]-th of these."""
    places = range(32 // bits)
    columns = transposed_codes(_padded(data, 4, 1).view(torch.int32), bits, places)
    return transposed_codes(columns.index_select(0, order), bits, places)[: len(data)].view(torch.uint8)


def transposed_codes(words: Tensor, bits: int, places: Sequence[int]) -> Tensor:
    """int32 [K, N / n] -> [N, K / n], where a word holds n codes, and that of its column c at places[c].

    Each square of n words is transposed by swapping ever smaller corners, so no code is ever on its own.
    """
    count = 32 // bits
    # First the words themselves, which leaves those of a square in different slabs.
    slabs = _padded(words, count, 0).reshape(-1, count * words.shape[1]).T.clone(memory_format=torch.contiguous_format)
    rows = slabs.view(count, words.shape[1], -1).unbind()
    difference = torch.empty_like(rows[0])
    for shift, mask in _LOWER_HALVES.items():
        step = shift // bits
        for i in (i for i in range(count) if step and not i & step):
            torch.bitwise_right_shift(rows[i], shift, out=difference).bitwise_xor_(rows[i + step]).bitwise_and_(mask)
            rows[i + step].bitwise_xor_(difference)
            rows[i].bitwise_xor_(difference.bitwise_left_shift_(shift))
    return torch.stack([rows[place] for place in places], 1).flatten(0, 1)


def _padded(matrix: Tensor, multiple: int, axis: int) -> Tensor:
    more = -matrix.shape[axis] % multiple
    return pad(matrix, (0, more) if axis else (0, 0, 0, more)) if more else matrix
