"""The operations that carry a state from token to token."""

from collections.abc import Iterator
from itertools import accumulate
from math import nan
from typing import Any

import torch

import atb_py as atb
from atb_py.check.case import Case, Tensors, group

# For each sequence: its new tokens, its earlier ones, and its row of the state.
_Sequences = list[tuple[int, int, int]]
_MIXED: _Sequences = [(1, 9, 3), (5, 0, 0), (2, 4, -1), (0, 0, 4), (2, 1, 1)]


def _sequences(t: Tensors, sequences: _Sequences, *kept: int) -> tuple[int, list[torch.Tensor]]:
    """The count of tokens, of which the last has no sequence; then the state and what finds its rows."""
    state = t(5, *kept, dtype=torch.float32)
    for _, earlier, row in sequences:
        if row >= 0 and not earlier:
            state[row] = nan
    starts = [0, *accumulate(new for new, _, _ in sequences)]
    lengths, rows = [new + earlier for new, earlier, _ in sequences], [row for _, _, row in sequences]
    return starts[-1] + 1, [state, t.ints(starts), t.ints(lengths), t.ints(rows, torch.int64)]


@group()
def causal_conv(t: Tensors) -> Iterator[Case]:
    def case(name: str, sequences: _Sequences, channels: int, taps: int, *, plain: bool = False) -> Case:
        def convolve(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, *rest: torch.Tensor) -> object:
            return atb.causal_conv(x, weight, *rest, bias=bias, silu=not plain)

        tokens, layout = _sequences(t, sequences, taps - 1, channels)
        return Case(name, convolve, t(tokens, channels), t(taps, channels), None if plain else t(channels), *layout)

    yield case("a mixed batch", _MIXED, 77, 4)
    yield case("no bias or SiLU", _MIXED, 64, 3, plain=True)
    yield case("many channels", [(6, 2, 2)], 2100, 4)
    yield case("one tap", _MIXED, 3, 1)
    yield case("many taps", [(12, 0, 1), (3, 20, 0)], 9, 10)
    yield case("no sequences", [], 5, 2)


@group()
def gated_delta_rule(t: Tensors) -> Iterator[Case]:
    def case(name: str, sequences: _Sequences, key_heads: int, heads: int, depth: int, width: int, **rest: Any) -> Case:
        tokens, layout = _sequences(t, sequences, heads, depth, width)
        qkv = t(tokens, key_heads, depth), t(tokens, key_heads, depth), t(tokens, heads, width)
        gates = t(tokens, heads, scale=3), t(tokens, heads), t.floats(torch.linspace(-4, 3, heads)), t(heads)
        return Case(name, atb.gated_delta_rule, *qkv, *gates, *layout, **rest)

    yield case("a mixed batch", _MIXED, 2, 4, 19, 37)
    yield case("real heads", [(3, 0, 2), (1, 7, 0)], 1, 2, 128, 128)
    yield case("several chunks", [(70, 0, 1), (33, 5, 4)], 1, 1, 8, 70, scale=1.0, max_beta=2.0, eps=0.1)
    yield case("single values", _MIXED, 1, 3, 1, 1)
    yield case("no sequences", [], 1, 1, 4, 4)
