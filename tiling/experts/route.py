"""Route: a block takes a run of tokens."""

import math
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import Self

from atb_py.tiling.accelerator import alignment, tile_shape
from atb_py.tiling.base.platform import Platform, power_of_two
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.struct import OptionalIndices, RangeTiling, Scratch


class Scores(IntEnum):
    """What a token's logits become."""

    GIVEN = 0
    SOFTMAX = auto()
    SIGMOID = auto()


@dataclass(frozen=True)
class Normalizing:
    """If it is on, the chosen scores are divided by max(their sum + added, least)."""

    on: bool = False
    added: float = 0.0
    least: float = float("-inf")


@dataclass(frozen=True)
class ExpertGroups:
    """Confines a token to the best `kept` of `count` equal groups, each of which counts its largest scores."""

    count: int = 1
    kept: int = 1
    counted: int = 1
    outside: float = float("-inf")  # the score of an expert in any other group


@dataclass(frozen=True, kw_only=True)
class RouteTiling(RangeTiling):
    logits: TensorSpec  # [tokens, experts]
    bias: TensorSpec | None  # [experts], which counts in the choice and not in the weights
    replica_counts: OptionalIndices  # [experts]
    replicas: TensorSpec | None  # [experts, any]: the ids that stand for each
    weights: TensorSpec  # [tokens, choices]
    experts: TensorSpec  # [tokens, choices]
    scores: Scores
    by_logits: bool  # they are ranked in place of the scores
    normalizing: Normalizing
    groups: ExpertGroups
    scale: float
    buffer: Scratch.Float = 0
    bias_buffer: Scratch.Float = 0
    score_buffer: Scratch.Float = 0
    choice: Scratch.Float = 0
    merits: Scratch.Float = 0
    best: Scratch.Float = 0
    rank_keys: Scratch.Int64 = 0

    def tile(self, platform: Platform) -> Self:
        tokens, count = self.logits.shape
        buffers = ["buffer", "bias_buffer", "score_buffer", "choice", "merits", "best", "rank_keys"]
        return self.split(platform, tokens, 32 * count, **dict.fromkeys(buffers, count))

    def tile_accelerator(self, platform: Platform) -> Self:
        """With every group kept, all experts are one group. One warp reduces a few without shared memory."""
        tokens, count = self.logits.shape
        groups = self.groups.count if self.groups.kept < self.groups.count else 1
        return self.with_variant(
            tokens,
            GROUPS=power_of_two(groups),
            COLUMNS=tile_shape(platform, count // groups, arrays=1)[1],
            CHOICES=tile_shape(platform, self.experts.shape[1], arrays=1)[1],
            SCORES=self.scores.name,
            BY_LOGITS=self.by_logits,
            ALIGN=math.gcd(alignment(platform, self.logits), count // groups),
            num_warps=1 if count <= 256 else 4,
        )
