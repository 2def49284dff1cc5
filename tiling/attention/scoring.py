"""How attention turns q . k into weights. An op holds one Scoring, and hands it to its kernel."""

from dataclasses import dataclass
from enum import IntEnum


class MaskKind(IntEnum):
    ADDED = 0
    ZERO_HIDES = 1
    ONE_HIDES = 2


class MaskRows(IntEnum):
    """Which row of the mask a query reads."""

    BY_QUERY = 0  # its number in its sequence
    BY_TOKEN = 1  # its number in the batch
    BY_POSITION = 2  # that of its own key
    FOLDED = 3  # the mask is CHUNK wide, and serves each chunk of keys: the query's position, from the chunk's start


@dataclass(frozen=True)
class Band:
    """The first `queries` and `keys` come in tiles, and those in steps. Among them, a query in step a of its tile sees
    the keys in the steps above a - before and below a + after, of every tile.
    """

    tile: int = 0  # 0 for no band
    step: int = 0
    before: int = 0
    after: int = 0
    queries: int = 0
    keys: int = 0


@dataclass(frozen=True)
class Scoring:
    """score = clamp(cap(q . k * scale)) + ALiBi + mask, for the keys that a query sees.

    The tensors that go with it, which are the mask, the slopes and the sinks, are inputs of the op. A kernel names the
    fields that it reads, and gets no launch that sets another.
    """

    scale: float | None = None  # None for 1 / sqrt(width), which a launch fills in
    causal: bool = False  # a query sees no key beyond its own and the `window_after` that follow
    window: int = 0  # unless it is 0, a causal query sees only so many keys up to its own
    window_after: int = 0
    top_left: bool = False  # the first query stands at the first key, and not the last at the last
    soft_cap: float = 0.0  # unless it is 0, cap(x) = soft_cap * tanh(x / soft_cap)
    clamps: bool = False
    clamp_min: float = 0.0
    clamp_max: float = 0.0
    sqrt_distance: bool = False  # ALiBi's slopes multiply the root of a key's distance
    mask_kind: MaskKind = MaskKind.ADDED  # a launch makes it ZERO_HIDES for a boolean mask
    mask_rows: MaskRows = MaskRows.BY_QUERY
    band: Band = Band()
