"""AllReduce: the sum, maximum, minimum or product of every rank's tensor."""

from dataclasses import dataclass

import torch
import torch.distributed as dist

from atb_py.kernels.devices import backend_for
from atb_py.ops.base.enums import AclDataType, CommMode
from atb_py.ops.base.param import Binding, Choice
from atb_py.ops.collectives.collective import Collective, CollectiveParam, Communicator, check_reduction, combine


class AllReduceParam(CollectiveParam):
    """x -> a tensor of its shape, the same on every rank."""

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
        self._only_default("quant_type", "out_data_type")
        reduction = check_reduction("all_reduce_type", self.all_reduce_type)
        return Binding(AllReduce(self._ranks(), reduction), AllReduce.inputs)


@dataclass(frozen=True)
class AllReduce(Collective):
    reduction: str = "sum"

    def reference(self, x: torch.Tensor) -> list[torch.Tensor]:
        if backend_for(x.device).reduces_in_order:
            return [combine(self.ranks.gather(x), self.reduction)]
        total = x.clone(memory_format=torch.contiguous_format)
        op = getattr(dist.ReduceOp, "PRODUCT" if self.reduction == "prod" else self.reduction.upper())
        with self.ranks.meeting():
            dist.all_reduce(total, op, self.ranks.group)
        return [total]
