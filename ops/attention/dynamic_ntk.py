"""DynamicNTK: rotary tables, where each sequence of a ragged batch has frequencies of its own."""

from dataclasses import dataclass

import torch

from atb_py.errors import AtbError
from atb_py.ops.base import checks as check
from atb_py.ops.base.enums import AclDataType, dtype_of
from atb_py.ops.base.op import Op
from atb_py.ops.base.param import Binding, Param, unsupported
from atb_py.tiling.base.spec import FLOATS, DType, TensorSpec


class DynamicNTKParam(Param):
    """positions [T], inv_freq [B, D/2], lengths [B] -> sin, cos [T, D] of position * inv_freq, tiled twice."""

    out_data_type: AclDataType = AclDataType.ACL_DT_UNDEFINED

    def _bind(self) -> Binding:
        if (dtype := dtype_of("out_data_type", self.out_data_type)) not in FLOATS:
            raise unsupported("out_data_type", self.out_data_type)
        return Binding(DynamicNTK(dtype), DynamicNTK.inputs)


@dataclass(frozen=True)
class DynamicNTK(Op):
    inputs = ("positions", "inv_freq", "lengths")

    dtype: DType

    @property
    def output_count(self) -> int:
        return 2

    def infer(self, positions: TensorSpec, inv_freq: TensorSpec, lengths: TensorSpec) -> list[TensorSpec]:
        check.floats(inv_freq=inv_freq)
        check.shape("inv_freq", inv_freq, check.column("lengths", lengths), "frequencies")
        table = TensorSpec((check.column("positions", positions, "tokens"), 2 * inv_freq.shape[1]), self.dtype)
        return [table, table]

    def reference(self, positions: torch.Tensor, inv_freq: torch.Tensor, lengths: torch.Tensor) -> list[torch.Tensor]:
        counts, tokens = lengths.flatten().long(), len(positions)
        if not (((counts >= 0) & (counts <= tokens)).all() and counts.sum() == tokens):
            raise AtbError(f"lengths: expected counts that sum to the {tokens} positions, got {counts.tolist()}")
        # In fp32, the angle of a far position would be off by more than a step of the result.
        angles = positions.reshape(-1, 1).double() * inv_freq.double().repeat_interleave(counts, 0)
        return [angles.sin().tile(2), angles.cos().tile(2)]
