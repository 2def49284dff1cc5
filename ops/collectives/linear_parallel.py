"""LinearParallel: a matrix product and a collective. The product is packed and fused like any other."""

from dataclasses import dataclass
from typing import Any

from pydantic import Field

from atb_py.errors import expect
from atb_py.ops.base import checks as check
from atb_py.ops.base.enums import AclDataType, CommMode, float_dtype_of
from atb_py.ops.base.op import Composed, Emitter, Value
from atb_py.ops.base.param import Binding, Choice, Fields, present, unsupported
from atb_py.ops.collectives.all_gather import AllGather
from atb_py.ops.collectives.all_reduce import AllReduce
from atb_py.ops.collectives.collective import CollectiveParam, Communicator, Ranks
from atb_py.ops.collectives.reduce_scatter import ReduceScatter
from atb_py.ops.collectives.subgroups import GatherAmong, ReduceScatterAmong
from atb_py.ops.elementwise.elementwise import plain
from atb_py.ops.linear.linear import Matmul
from atb_py.ops.movement.reshape import Expand
from atb_py.ops.movement.views import reshaped
from atb_py.tiling.elementwise.elementwise import Opcode


class LinearParallelParam(CollectiveParam):
    """x [m, ..., k], weight [n, k], {bias, scale}, {residual [n]}, {token_scale} -> [m, ..., n], {the gathered x}.

    A reduce-scatter divides m by rank_size, and an all-gather multiplies it; together, they go by `two_dim_TP_info`.
    With `quant_type`, the product is Linear's in int8. Its bias may be empty, and PER_TENSOR has one scale.

    >>> project = atb.Operation(atb.LinearParallelParam(rank=rank, rank_size=2))  # needs 2 processes
    >>> project.forward([ones(1, 8), ones(3, 8)])  # each has half of k, and their products are summed
    [tensor([[16., 16., 16.]])]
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
    two_dim_TP_info: TwoDimTPInfo = Field(default_factory=TwoDimTPInfo)
    moe_info: MoeInfo = Field(default_factory=lambda: LinearParallelParam.MoeInfo(1, 1, 1))

    def _bind(self) -> Binding:
        if self.type in (_Type.UNDEFINED, _Type.MAX):
            raise unsupported("type", self.type)
        keepable = self.type == _Type.ALL_GATHER_LINEAR
        expect(keepable or not self.keep_intermediate, "keep_intermediate", f"False with {self.type.name}", True)
        int8 = self.quant_type != self.QuantType.QUANT_TYPE_UNQUANT
        if self.quant_type in (self.QuantType.QUANT_TYPE_PER_GROUP, self.QuantType.QUANT_TYPE_MAX):
            raise unsupported("quant_type", self.quant_type, because="the layout of its scales is not known here")
        product = Matmul(
            False, self.trans_weight, dequantized=float_dtype_of("out_data_type", self.out_data_type) if int8 else None
        )
        op = LinearParallel(self._ranks(), self.type, product, self.keep_intermediate, *self._subgroups())
        per_token = self.quant_type == self.QuantType.QUANT_TYPE_PER_TOKEN
        inputs = present(bias=int8, scale=int8, residual=self.has_residual, token_scale=per_token)
        return Binding(op, ("x", "weight", *inputs))

    def _subgroups(self) -> tuple[tuple[int, ...], ...]:
        """The ranks that this one gathers with, and those that it reduces with: its row and its column of a grid."""
        if self.type != _Type.ALL_GATHER_LINEAR_REDUCE_SCATTER:
            return ()
        grid = self.two_dim_TP_info
        fits = grid.ag_dim > 0 and grid.ag_dim * grid.rs_dim == self.rank_size
        expect(fits, "two_dim_TP_info", f"ag_dim * rs_dim = rank_size, which is {self.rank_size}", grid)
        inner = grid.ag_dim if grid.inner_dim_is_ag else grid.rs_dim
        first = self.rank // inner * inner
        row, column = tuple(range(first, first + inner)), tuple(range(self.rank % inner, self.rank_size, inner))
        return (row, column) if grid.inner_dim_is_ag else (column, row)


_Type = LinearParallelParam.ParallelType


@dataclass(frozen=True)
class LinearParallel(Composed):
    inputs = ("x", "weight", "residual", "bias", "scale", "token_scale")
    optional = inputs[2:]

    ranks: Ranks
    kind: _Type = _Type.LINEAR_ALL_REDUCE
    product: Matmul = Matmul(False, True)  # noqa: RUF009 (it is frozen)
    keep_gathered: bool = False
    gathering: tuple[int, ...] = ()  # the ranks of the two exchanges, where there are both
    reducing: tuple[int, ...] = ()

    @property
    def output_count(self) -> int:
        return 1 + self.keep_gathered

    def compose(self, emit: Emitter, *inputs: Any) -> list[Value]:
        x, weight, residual, bias, scale, token_scale = inputs
        check.min_rank("x", x.spec, 2)
        check.shape("weight", weight.spec, *("nk" if self.product.transpose_b else "kn"))
        own_rows, outputs = x.shape[0], weight.shape[not self.product.transpose_b]
        x = self._gathered(emit, x)
        if token_scale and token_scale.shape[:1] == (own_rows,):
            token_scale = self._gathered(emit, token_scale)
        bias, scale = (_by_column(emit, vector, outputs) for vector in (bias, scale))
        y = self._reduced(emit, emit(self.product, x, weight, bias, None, scale, token_scale)[0])
        if residual:
            check.parameter("residual", residual.spec, y.shape[-1])
            [y] = emit(plain(Opcode.ADD, y.dtype), y, reshaped(emit, residual, y.shape[-1]))
        return [y, x][: self.output_count]

    def _gathered(self, emit: Emitter, x: Value) -> Any:
        if self.kind == _Type.ALL_GATHER_LINEAR:
            return reshaped(emit, emit(AllGather(self.ranks), x)[0], self.ranks.size * x.shape[0], *x.shape[1:])
        return emit(GatherAmong(self.ranks, self.gathering), x)[0] if self.gathering else x

    def _reduced(self, emit: Emitter, y: Value) -> Any:
        if self.kind == _Type.LINEAR_ALL_REDUCE:
            return emit(AllReduce(self.ranks), y)[0]
        if self.kind == _Type.LINEAR_REDUCE_SCATTER:
            return emit(ReduceScatter(self.ranks), y)[0]
        return emit(ReduceScatterAmong(self.ranks, self.reducing), y)[0] if self.reducing else y


def _by_column(emit: Emitter, vector: Value | None, outputs: int) -> Any:
    """One value serves all columns, and an empty vector is none."""
    if not vector or not vector.spec.numel:
        return None
    return emit(Expand((outputs,)), reshaped(emit, vector, 1))[0] if vector.spec.numel == 1 else vector
