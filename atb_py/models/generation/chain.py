"""A sequence's tokens, and where the model keeps what it has read of them."""

from array import array
from dataclasses import dataclass, field
from hashlib import sha256

from atb_py.models.families.definition import RopeLimit
from atb_py.tiling.base.platform import ceil_div

BLOCK_SIZE = 32
STEP_TOKENS = 512  # bounds the arena; more would be no faster
STEP_SEQUENCES = 128
DRAFT_TOKENS = 16  # up to about here a step is bound by memory, and a further row costs little


def blocks_for(tokens: int) -> int:
    return ceil_div(tokens, BLOCK_SIZE)


@dataclass
class Table:
    """A sequence's blocks of one kind, by position."""

    blocks: list[int]
    first: int = 0  # those before it lie behind the window, and are no longer the sequence's
    named: int = 0  # the pool has been told the content of those before it
    promised: int = 0  # so many it may hold at once, if it takes them as it goes


@dataclass
class Row:
    """A sequence's row of the recurrent states."""

    index: int
    stops: frozenset[int] = frozenset()  # the lengths at which a step must end, so that the states can be saved
    latest: bytes = b""  # the key of the copy that it saved last, other than at a stop


@dataclass(eq=False)
class Chain:
    tokens: list[int]
    salt: bytes = b""  # whatever else the layers' results depend on
    cached: int = 0  # tokens that the model has read
    tables: list[Table] = field(default_factory=list)  # of the layers without a window, and then of those with one
    row: Row | None = None
    scaled_for: int = 0  # the length that its rope is scaled for, once that is past the model's limit
    _keys: list[bytes] = field(default_factory=list)

    def keys(self, tokens: int) -> list[bytes]:
        """For each whole block within so many tokens, a digest of it and of all that comes before it."""
        for start in range(len(self._keys) * BLOCK_SIZE, tokens - BLOCK_SIZE + 1, BLOCK_SIZE):
            before = self._keys[-1] if self._keys else sha256(b"%d " % self.scaled_for + self.salt).digest()
            self._keys.append(sha256(before + array("i", self.tokens[start : start + BLOCK_SIZE]).tobytes()).digest())
        return self._keys[: tokens // BLOCK_SIZE]

    def scale_rope(self, limit: RopeLimit | None, prompt: int) -> None:
        """Before it is read from its start. Under another scaling, the same tokens get other keys."""
        length = len(self.tokens) if limit and limit.switches else prompt
        if limit and length > limit.length and not self.scaled_for:
            self.scaled_for = limit.length + 1 if limit.switches else length
            self._keys.clear()
