"""NormRopeConcat with results that keep the layout of its inputs. Only the planner makes it."""

from dataclasses import dataclass
from typing import Any

import torch

from atb_py.kernels.lowering import Lowering
from atb_py.ops.norm_rope_concat import NormRopeConcat
from atb_py.tiling.base.spec import TensorSpec

_SWAP = (0, 2, 1, 3)


@dataclass(frozen=True)
class TokensFirstNormRopeConcat(NormRopeConcat):
    """Gives [B, S+E, N, D], and no statistics."""

    def infer(self, *specs: TensorSpec | None) -> list[TensorSpec]:
        return [TensorSpec([spec.shape[axis] for axis in _SWAP], spec.dtype) for spec in super().infer(*specs)]

    def reference(self, *tensors: Any) -> list[torch.Tensor]:
        return [result.permute(_SWAP) for result in super().reference(*tensors)]

    def lower(self, emit: Lowering, *views: Any) -> None:
        count = len(self.inputs)
        super().lower(emit, *views[:count], *(out.permute(*_SWAP) for out in views[count:]))
