"""All that differs between CUDA and Ascend at run time: the device's module, its figures, its matrix products."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

import torch

from atb_py.kernels.coded import Coding
from atb_py.kernels.lowering import Lowering
from atb_py.kernels.packing import Packing, Wishes
from atb_py.kernels.schedule import Schedule
from atb_py.tiling.base.platform import Platform
from atb_py.tiling.base.spec import DType, TensorSpec


class Replaying:
    """What a device graph needs besides its tensors. By default, nothing."""

    def applies(self) -> bool:
        """Whether the graph serves what the tensors now hold. Asked before each capture and each replay."""
        return True

    def capturing(self) -> AbstractContextManager[dict[str, Any]]:
        """Surrounds a capture, and gives further options for it."""
        return nullcontext({})

    def replay(self, graph: Any) -> None:
        graph.replay()


class Vendor:
    runtime: Any  # torch.cuda or torch.npu, which have the same streams, events and graphs
    triton_advice: str
    collectives: str
    # By a kernel's name, what hands its launch to the vendor's own operators. It gives False for one that they refuse.
    lowerings: ClassVar[Mapping[str, Callable[[Lowering, Any], bool]]] = {}

    def platform(self, device: torch.device) -> Platform:
        raise NotImplementedError

    def new_graph(self) -> Any:
        raise NotImplementedError

    def packing(self, weight: TensorSpec, x: DType, wishes: Wishes, device: torch.device) -> Packing | None:
        """As the vendor's own products want a weight, if they can take it."""
        return None

    def coded_packing(self, weight: TensorSpec, coding: Coding, x: DType, device: torch.device) -> Packing | None:
        return None

    def latent_widths(self, width: int, dtype: torch.dtype) -> tuple[int, ...]:
        return (width,)

    def replaying(self, schedule: Schedule) -> Replaying:
        """Asked just after a run of the schedule, on the tensors that its graph will have."""
        return Replaying()

    def upload(self, values: torch.Tensor, device: torch.device) -> torch.Tensor:
        """Unlike a copy from pageable memory, this does not wait for the stream."""
        return values.pin_memory().to(device, non_blocking=True)

    @property
    def products(self) -> tuple[Callable[..., None], ...]:
        """The Python calls that only enqueue work, and so may be captured."""
        return (self.matmul,)

    def matmul(self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor) -> None:
        """out [batch, rows, n] = x [batch, rows, k] @ weight [batch, n, k]^T + bias [batch, n], rounded once."""
        if any(tensor is not None and tensor.dtype != out.dtype for tensor in (x, weight, bias)):
            wide = torch.bmm(x.float(), weight.float().mT)
            out.copy_(wide if bias is None else wide + bias[:, None])
        elif len(x) == 1 and bias is not None:
            torch.addmm(bias[0], x[0], weight[0].mT, out=out[0])
        elif len(x) == 1:
            torch.mm(x[0], weight[0].mT, out=out[0])
        elif bias is not None:
            torch.baddbmm(bias[:, None], x, weight.mT, out=out)
        else:
            torch.bmm(x, weight.mT, out=out)


class Cuda(Vendor):
    runtime: Any = torch.cuda
    triton_advice = "install atb-py with its `cuda` extra"
    collectives = "nccl"

    def platform(self, device: torch.device) -> Platform:
        properties = self.runtime.get_device_properties(device)
        return Platform("cuda", properties.multi_processor_count, properties.shared_memory_per_block_optin)

    def new_graph(self) -> Any:
        return self.runtime.CUDAGraph()

    def matmul(self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor) -> None:
        if bias is None and x.dtype == weight.dtype != out.dtype == torch.float32:
            torch.bmm(x, weight.mT, out_dtype=torch.float32, out=out)  # spares a widened copy of the weight
        else:
            super().matmul(x, weight, bias, out)
