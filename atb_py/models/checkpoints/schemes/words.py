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
    codes = unpacked(data, bits).gather(1, order.expand(len(data), -1))
    if bits == 8:
        return codes
    pairs = pad(codes, (0, len(order) % 2)).view(torch.int16)
    return (pairs | pairs >> 4).to(torch.uint8)


def transposed_codes(words: Tensor, bits: int, places: Sequence[int]) -> Tensor:
    """int32 [K, N / n] -> [N, K / n], where a word holds n codes, and that of its column c at places[c].

    Each square of n words is transposed by swapping ever smaller corners, so no code is ever on its own.
    """
    count = 32 // bits
    rows = list(pad(words, (0, 0, 0, -len(words) % count)).unflatten(0, (-1, count)).unbind(1))
    for shift, mask in _LOWER_HALVES.items():
        step = shift // bits
        for i in (i for i in range(count) if step and not i & step):
            difference = (rows[i] >> shift ^ rows[i + step]) & mask
            rows[i], rows[i + step] = rows[i] ^ difference << shift, rows[i + step] ^ difference
    return torch.stack([rows[place] for place in places], -1).flatten(1).T.contiguous()
