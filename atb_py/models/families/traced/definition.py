"""A family of transformers, as a Definition."""

import re
from collections.abc import Mapping
from typing import Any

import torch

from atb_py.errors import AtbError, expect
from atb_py.graphs.ir.constants import Constant
from atb_py.models.families.definition import Definition, Network
from atb_py.models.families.step import LayerSpec
from atb_py.models.families.traced import ropes
from atb_py.models.families.traced.config import parse
from atb_py.models.families.traced.network import Halves, Layers
from atb_py.models.families.traced.rehearsal import rehearse
from atb_py.models.families.traced.skeleton import Skeleton
from atb_py.models.families.traced.watched_rope import WatchedRope
from atb_py.models.families.traced.weights import Spelling, needed_weights
from atb_py.models.stored import Tensors
from atb_py.ops.collectives.collective import Ranks

_IN_LAYER = re.compile(r"\.\d+\.")
_ROUTER = re.compile(r"\.(gate|router|wg)\.")


class FromTransformers(Definition):
    def __init__(self, raw: Mapping[str, Any]) -> None:
        self.model_type = raw["model_type"]
        config = parse(raw)
        rope = WatchedRope(config.get_text_config())
        try:
            self.skeleton = skeleton = Skeleton(config)
        except (KeyError, TypeError):
            rope.check_types()
            raise
        self._spelling, self._halves = Spelling(skeleton), Halves(skeleton)
        self._findings = findings = rehearse(skeleton, self._halves)
        rope.check_keys()
        self.vocab_size, self.context_length = findings.vocab_size, ropes.context_length(config.get_text_config())
        self.projections = {name: tuple(skeleton.saved[f"{name}.weight"].shape) for name in findings.projections}
        limits = {stretched.limit for stretched in skeleton.ropes}
        if len(limits) > 1:
            raise AtbError("its ropes change at different lengths")
        self.rope_limit = next(iter(limits), None)

    def check_split(self, size: int) -> None:
        expect(size == 1, "tensor_parallel", f"1, as {self.model_type} is traced and cannot be split", size)

    def layer_specs(self, ranks: Ranks) -> list[LayerSpec]:
        return list(self._findings.layer_specs)

    def standard_name(self, name: str) -> str:
        return self._spelling.renamed(name)[0]

    def weights(self, tensors: Tensors, ranks: Ranks) -> Tensors:
        return needed_weights(self.skeleton, self._spelling, self._findings.weights, tensors)

    def is_delicate(self, weight: str) -> bool:
        return not _IN_LAYER.search(weight) or bool(_ROUTER.search(weight)) or weight.endswith(("key_up", "value_up"))

    def network(
        self, weights: Mapping[str, Constant], ranks: Ranks, dtype: torch.dtype, device: torch.device
    ) -> Network:
        return Layers(self._halves, weights, dtype)
