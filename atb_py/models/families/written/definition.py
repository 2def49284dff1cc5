"""A hand-written family, as a Definition."""

from collections.abc import Mapping

import torch
from torch import Tensor

from atb_py.graphs.ir.constants import Constant
from atb_py.models.families.definition import Definition, Network
from atb_py.models.families.step import LayerSpec
from atb_py.models.families.written.config import ModelConfig
from atb_py.models.families.written.network import Layers
from atb_py.models.families.written.sharding import Shard, check_split
from atb_py.models.families.written.weights import EMBEDDING, HEAD, shard_weights, standard_name, weight_shapes
from atb_py.models.stored import Tensors
from atb_py.ops.collectives.collective import Ranks


class Written(Definition):
    def __init__(self, config: ModelConfig) -> None:
        self.config, self.model_type = config, config.model_type
        self.vocab_size, self.context_length = config.vocab_size, config.context_length
        shapes = weight_shapes(config).items()
        self.projections = {name.removesuffix(".weight"): s for name, s in shapes if name.endswith("_proj.weight")}

    def check_split(self, size: int) -> None:
        check_split(self.config, size)

    def layer_specs(self, ranks: Ranks) -> list[LayerSpec]:
        config = self.config
        heads = (Shard(config, ranks).kv_heads, config.head_size)
        return [LayerSpec((heads, heads), window=config.window(i)) for i in range(config.num_hidden_layers)]

    def standard_name(self, name: str) -> str:
        return standard_name(name)

    def weights(self, tensors: Tensors, ranks: Ranks) -> Tensors:
        return shard_weights(Shard(self.config, ranks), tensors)

    def is_delicate(self, weight: str) -> bool:
        return weight.endswith((EMBEDDING, HEAD, "mlp.gate.weight"))

    def network(
        self, weights: Mapping[str, Constant], ranks: Ranks, dtype: torch.dtype, device: torch.device
    ) -> Network:
        return Layers(Shard(self.config, ranks), weights, dtype, device)

    def cut_factors(self, ranks: Ranks, name: str, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        return Shard(self.config, ranks).cut_factors(name, a, b)
