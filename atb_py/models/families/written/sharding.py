"""Tensor parallelism: which slice of each weight a rank holds.

Projections into a block are cut by heads or by output columns. Those out of it are cut along their reduction, so
that the ranks' results add up. The vocabulary is cut into runs of tokens.
"""

from dataclasses import dataclass
from functools import partial

import torch

from atb_py.errors import expect
from atb_py.models.families.written.config import ModelConfig
from atb_py.models.stored import Stored
from atb_py.ops.collectives.collective import Ranks
from atb_py.tiling.base.platform import ceil_div
from atb_py.tiling.base.spec import Shape

_VOCABULARIES = ("embed_tokens", "lm_head")
_INWARD = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "gate_up_proj")
_OUTWARD = ("o_proj", "down_proj")


def check_split(config: ModelConfig, size: int) -> None:
    heads, kv_heads = config.num_attention_heads, config.kv_heads
    layers = range(config.num_hidden_layers)
    widths = sorted({mixture.width if mixture else config.intermediate_size for mixture in map(config.mixture, layers)})
    sizes = [
        n
        for n in range(1, heads + 1)
        if all(count % n == 0 for count in (heads, *widths)) and (kv_heads % n == 0 or n % kv_heads == 0)
    ]
    model = f"{heads} heads, {kv_heads} KV heads and {' or '.join(map(str, widths))} MLP columns"
    expect(size in sizes, "tensor_parallel", f"one of {', '.join(map(str, sizes))}, to split {model}", size)


@dataclass(frozen=True)
class Shard:
    config: ModelConfig
    ranks: Ranks

    @property
    def kv_heads(self) -> int:
        """Where the ranks outnumber them, neighbours hold copies of one."""
        return max(self.config.kv_heads // self.ranks.size, 1)

    @property
    def _run_length(self) -> int:
        return ceil_div(self.config.vocab_size, self.ranks.size)

    @property
    def _tokens(self) -> slice:
        return slice(self.ranks.rank * self._run_length, (self.ranks.rank + 1) * self._run_length)

    def embedding_rows(self) -> torch.Tensor:
        """Each token's row in this rank's table. The other ranks' tokens get its last, which holds zeros."""
        rows = torch.full((self.config.vocab_size,), self._run_length, dtype=torch.int32, device="cpu")
        own = rows[self._tokens]
        torch.arange(len(own), out=own)
        return rows

    def shape(self, name: str, whole: Shape) -> Shape:
        if self._is_vocabulary(name):
            return (self._run_length + 1, whole[1])
        axis, pieces = self._split(name, len(whole))
        return (*whole[:axis], whole[axis] // pieces, *whole[axis + 1 :])

    def cut(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """This rank's slice of the weight `name`, or of one expert's matrix within it."""
        if self._is_vocabulary(name):
            own = tensor[self._tokens]
            return torch.nn.functional.pad(own, (0, 0, 0, self._run_length + 1 - len(own)))
        axis, pieces = self._split(name, tensor.dim())
        halves = 2 if name.endswith("gate_up_proj") and tensor.dim() == 3 else 1
        piece = self.ranks.rank * pieces // self.ranks.size
        cut: torch.Tensor = tensor.unflatten(axis, (halves, pieces, -1))
        return cut.select(axis + 1, piece).flatten(axis, axis + 1)

    def cut_stored(self, name: str, stored: Stored) -> Stored:
        if self.ranks.size == 1:
            return stored
        shape = self.shape(name, stored.shape)
        if len(shape) > 1 and _module(name) in _OUTWARD:
            return stored.columns(self.ranks.rank * shape[-1], shape[-1])
        return stored.map_rows(shape, partial(self.cut, name))

    def cut_factors(self, name: str, a: torch.Tensor, b: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The factors of this rank's slice of b @ a, which is a change to the projection `name`."""
        return (a, self.cut(name, b)) if _module(name) in _INWARD else (self.cut(name, a), b)

    def _is_vocabulary(self, name: str) -> bool:
        return self.ranks.size > 1 and _module(name) in _VOCABULARIES

    def _split(self, name: str, axes: int) -> tuple[int, int]:
        """The axis that is cut, and into how many pieces."""
        module, size = _module(name), self.ranks.size
        if module in _INWARD:
            return max(axes - 2, 0), min(size, self.config.kv_heads) if module in ("k_proj", "v_proj") else size
        return (axes - 1, size) if module in _OUTWARD and axes > 1 else (0, 1)


def _module(name: str) -> str:
    return name.removesuffix(".weight").removesuffix(".bias").rpartition(".")[2]
