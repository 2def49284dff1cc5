"""AllReduce: the sum, maximum, minimum or product of every rank's tensor."""

from dataclasses import dataclass

import torch
import torch.distributed as dist

from atb_py.kernels.devices import backend_for
from atb_py.ops.base import checks as check
from atb_py.ops.base.enums import AclDataType, CommMode, float_dtype_of
from atb_py.ops.base.op import Composed, Emitter, Value
from atb_py.ops.base.param import Binding, Choice, unsupported
from atb_py.ops.collectives.collective import Collective, CollectiveParam, Communicator, Ranks, check_reduction, combine
from atb_py.ops.elementwise.elementwise import Elementwise, cast
from atb_py.ops.movement.views import reshaped
from atb_py.tiling.base.spec import DType
from atb_py.tiling.elementwise.elementwise import Instruction, Opcode


class AllReduceParam(CollectiveParam):
    """x -> a tensor of its shape, the same on every rank.

    With `quant_type`: int8 x, scale [1] or [n], offset [1] -> the sum of (x + offset) * scale, as `out_data_type`.

    >>> atb.Operation(atb.AllReduceParam(rank, rank_size=2)).forward([ones(3)])  # needs 2 processes
    [tensor([2., 2., 2.])]
    """

    class QuantType(Choice):
        QUANT_TYPE_UNQUANT = 0
        QUANT_TYPE_UNDEFINED = 0
        QUANT_TYPE_PER_TENSOR = 1
        QUANT_TYPE_PER_CHANNEL = 2
        QUANT_TYPE_MAX = 3

    rank: int = 0
    rank_size: int = 0
    rank_root: int = 0
    all_reduce_type: str = "sum"
    backend: str = "hccl"
    hccl_comm: Communicator = None
    comm_mode: CommMode = CommMode.COMM_MULTI_PROCESS
    rank_table_file: str = ""
    comm_domain: str = ""
    quant_type: QuantType = QuantType.QUANT_TYPE_UNQUANT
    out_data_type: AclDataType = AclDataType.ACL_DT_UNDEFINED

    def _bind(self) -> Binding:
        reduction = check_reduction("all_reduce_type", self.all_reduce_type)
        if not self.quant_type:
            return Binding(AllReduce(self._ranks(), reduction), AllReduce.inputs)
        if self.quant_type == self.QuantType.QUANT_TYPE_MAX:
            raise unsupported("quant_type", self.quant_type)
        self._only_default("all_reduce_type", within=self.quant_type.name)
        dtype = float_dtype_of("out_data_type", self.out_data_type)
        op = Int8AllReduce(self._ranks(), self.quant_type == self.QuantType.QUANT_TYPE_PER_CHANNEL, dtype)
        return Binding(op, op.inputs)


@dataclass(frozen=True)
class AllReduce(Collective):
    has_fixed_shares = True

    reduction: str = "sum"

    def reference(self, x: torch.Tensor) -> list[torch.Tensor]:
        if backend_for(x.device).reduces_in_order:
            return [combine(self.ranks.gather(x), self.reduction)]
        total = x.clone(memory_format=torch.contiguous_format)
        op = getattr(dist.ReduceOp, "PRODUCT" if self.reduction == "prod" else self.reduction.upper())
        with self.ranks.meeting():
            dist.all_reduce(total, op, self.ranks.group)
        return [total]


@dataclass(frozen=True)
class Int8AllReduce(Composed):
    inputs = ("x", "scale", "offset")

    ranks: Ranks
    per_channel: bool
    dtype: DType

    @property
    def name(self) -> str:
        return "AllReduce"

    def compose(self, emit: Emitter, x: Value, scale: Value, offset: Value) -> list[Value]:
        check.dtypes([DType.INT8], x=x.spec)
        check.min_rank("x", x.spec, 1)
        check.parameter("scale", scale.spec, x.shape[-1] if self.per_channel else 1)
        check.parameter("offset", offset.spec, 1)
        scale, offset = (reshaped(emit, vector, vector.spec.numel) for vector in (scale, offset))
        program = (Instruction(Opcode.ADD, 0, 2), Instruction(Opcode.MUL, 3, 1))
        [own] = emit(Elementwise(3, program, DType.FLOAT32), x, scale, offset)
        return emit(cast(self.dtype), *emit(AllReduce(self.ranks), own))
