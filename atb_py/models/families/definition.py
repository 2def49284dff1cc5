"""What a config says of a model, whether its layers are written here or traced."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from atb_py.graphs.ir.constants import Constant
from atb_py.models.families.step import LayerSpec, Step
from atb_py.models.stored import Tensors
from atb_py.ops.collectives.collective import Ranks
from atb_py.tiling.base.spec import Shape


class RopeLimit(NamedTuple):
    """Past this length, a rope's frequencies depend on the length of the sequence."""

    length: int
    switches: bool  # all of a longer sequence's tokens have one other set, and so its first must be read again


class Network(Protocol):
    """The layers over their weights. These run only while they are traced."""

    def body(self, step: Step) -> Tensor: ...

    def final_norm(self, hidden: Tensor) -> Tensor: ...

    def head(self, hidden: Tensor) -> Tensor: ...


class Definition(ABC):
    model_type: str
    vocab_size: int
    context_length: int
    rope_limit: RopeLimit | None = None
    projections: Mapping[str, Shape]  # the modules that an adapter may change, with their weights' shapes

    @abstractmethod
    def check_split(self, size: int) -> None:
        """Refuses a number of ranks that it cannot be split over."""

    @abstractmethod
    def layer_specs(self, ranks: Ranks) -> list[LayerSpec]:
        """The caller sets their dtype."""

    @abstractmethod
    def standard_name(self, name: str) -> str:
        """What transformers' model calls a tensor of a checkpoint."""

    @abstractmethod
    def weights(self, tensors: Tensors, ranks: Ranks) -> Tensors:
        """This rank's slice of each weight that it needs, checked but not read. Tied weights are one object."""

    @abstractmethod
    def is_delicate(self, weight: str) -> bool:
        """Whether it keeps 8 bits where the rest get 4: embeddings, heads and routers lose most, and save little."""

    @abstractmethod
    def network(
        self, weights: Mapping[str, Constant], ranks: Ranks, dtype: torch.dtype, device: torch.device
    ) -> Network:
        """`dtype` is that of the activations."""

    def cut_factors(self, ranks: Ranks, name: str, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        """The factors of this rank's slice of b @ a, which is a change to the projection `name`."""
        return a, b
