"""LinearParallel: a matrix product and a collective. The product is packed and fused like any other."""

from dataclasses import dataclass

from pydantic import Field

from atb_py.errors import expect
from atb_py.ops.base import checks as check
from atb_py.ops.base.enums import AclDataType, CommMode
from atb_py.ops.base.op import Composed, Emitter, Value
from atb_py.ops.base.param import Binding, Choice, Fields, present, unsupported
from atb_py.ops.collectives.all_gather import AllGather
from atb_py.ops.collectives.all_reduce import AllReduce
from atb_py.ops.collectives.collective import CollectiveParam, Communicator, Ranks
from atb_py.ops.collectives.reduce_scatter import ReduceScatter
from atb_py.ops.elementwise.elementwise import plain
from atb_py.ops.linear.linear import Matmul
from atb_py.ops.movement.reshape import Reshape
from atb_py.tiling.elementwise.elementwise import Opcode


class LinearParallelParam(CollectiveParam):
    """x [m, ..., k], weight [n, k], then a residual [n] -> [m, ..., n], and the gathered x if it is kept.

    A reduce-scatter divides m by rank_size, and an all-gather multiplies it.
    """

    class ParallelType(Choice):
        UNDEFINED = -1
        LINEAR_ALL_REDUCE = 0
        LINEAR_REDUCE_SCATTER = 1
        ALL_GATHER_LINEAR = 2
        PURE_LINEAR = 3
        ALL_GATHER_LINEAR_REDUCE_SCATTER = 4
        MAX = 7

    class QuantType(Choice):
        QUANT_TYPE_UNQUANT = -1
        QUANT_TYPE_UNDEFINED = -1
        QUANT_TYPE_PER_TENSOR = 0
        QUANT_TYPE_PER_CHANNEL = 1
        QUANT_TYPE_PER_GROUP = 2
        QUANT_TYPE_PER_TOKEN = 3
        QUANT_TYPE_MAX = 4

    class TwoDimTPInfo(Fields):
        ag_dim: int = 0
        rs_dim: int = 0
        inner_dim_is_ag: int = 1

    class MoeInfo(Fields):
        localExpertNums: int = 0
        epSize: int = 0
        tpSize: int = 0

    trans_weight: bool = True
    rank: int = 0
    rank_size: int = 0
    rank_root: int = 0
    has_residual: bool = False
    backend: str = "hccl"
    hccl_comm: Communicator = None
    comm_mode: CommMode = CommMode.COMM_MULTI_PROCESS
    rank_table_file: str = ""
    type: ParallelType = ParallelType.LINEAR_ALL_REDUCE
    keep_intermediate: bool = False
    quant_type: QuantType = QuantType.QUANT_TYPE_UNQUANT
    quant_group_size: int = 0
    out_data_type: AclDataType = AclDataType.ACL_DT_UNDEFINED
    comm_domain: str = ""
    # These two belong to types that are refused.
    two_dim_TP_info: TwoDimTPInfo = Field(default_factory=TwoDimTPInfo)
    moe_info: MoeInfo = Field(default_factory=lambda: LinearParallelParam.MoeInfo(1, 1, 1))

    def _bind(self) -> Binding:
        self._only_default("quant_type", "quant_group_size", "out_data_type")
        if not _Type.LINEAR_ALL_REDUCE <= self.type <= _Type.PURE_LINEAR:
            raise unsupported("type", self.type)
        keepable = self.type == _Type.ALL_GATHER_LINEAR
        expect(keepable or not self.keep_intermediate, "keep_intermediate", f"False with {self.type.name}", True)
        op = LinearParallel(self._ranks(), self.type, self.trans_weight, self.keep_intermediate)
        return Binding(op, present(x=True, weight=True, residual=self.has_residual))


_Type = LinearParallelParam.ParallelType


@dataclass(frozen=True)
class LinearParallel(Composed):
    inputs = ("x", "weight", "residual")
    optional = ("residual",)

    ranks: Ranks
    kind: _Type = _Type.LINEAR_ALL_REDUCE
    trans_weight: bool = True
    keep_gathered: bool = False

    @property
    def output_count(self) -> int:
        return 1 + self.keep_gathered

    def compose(self, emit: Emitter, x: Value, weight: Value, residual: Value | None) -> list[Value]:
        check.min_rank("x", x.spec, 2)
        check.shape("weight", weight.spec, *("nk" if self.trans_weight else "kn"))
        if self.kind == _Type.ALL_GATHER_LINEAR:
            rows = Reshape((self.ranks.size * x.shape[0], *x.shape[1:]))
            [x] = emit(rows, *emit(AllGather(self.ranks), x))
        [y] = emit(Matmul(False, self.trans_weight), x, weight)
        if self.kind == _Type.LINEAR_ALL_REDUCE:
            [y] = emit(AllReduce(self.ranks), y)
        elif self.kind == _Type.LINEAR_REDUCE_SCATTER:
            [y] = emit(ReduceScatter(self.ranks), y)
        if residual:
            check.parameter("residual", residual.spec, y.shape[-1])
            [y] = emit(plain(Opcode.ADD, y.dtype), y, *emit(Reshape(y.shape[-1:]), residual))
        return [y, x][: self.output_count]
