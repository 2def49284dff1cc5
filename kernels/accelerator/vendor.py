"""All that differs between CUDA and Ascend at run time: the device's module, its figures, its matrix products."""

import importlib
from collections.abc import Callable
from typing import Any

import torch

from atb_py.errors import AtbError
from atb_py.tiling.accelerator import ASCEND_910B
from atb_py.tiling.base.platform import Platform


class Vendor:
    runtime: Any  # torch.cuda or torch.npu, which have the same streams, events and graphs
    triton_advice: str
    collectives: str
    multiplies_int8 = False

    def platform(self, device: torch.device) -> Platform:
        raise NotImplementedError

    def new_graph(self) -> Any:
        raise NotImplementedError

    def upload(self, values: torch.Tensor, device: torch.device) -> torch.Tensor:
        """Unlike a copy from pageable memory, this does not wait for the stream."""
        return values.pin_memory().to(device, non_blocking=True)

    @property
    def products(self) -> tuple[Callable[..., None], ...]:
        """The Python calls that only enqueue work, and so may be captured."""
        return self.matmul, self.int8_matmul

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

    def int8_matmul(self, x: torch.Tensor, weight: torch.Tensor, scales: torch.Tensor, out: torch.Tensor) -> None:
        """The same for one 16-bit x and one int8 weight, with a scale for each of its rows."""
        raise NotImplementedError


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


class Ascend(Vendor):
    triton_advice = "install the triton-ascend that matches your CANN"
    collectives = "hccl"
    multiplies_int8 = True

    def __init__(self) -> None:
        try:
            self._torch_npu = importlib.import_module("torch_npu")
        except ImportError as error:
            raise AtbError(f"device: npu needs CANN and atb-py's `npu` extra: {error}") from None
        self.runtime = self._torch_npu.npu

    def platform(self, device: torch.device) -> Platform:
        properties = self.runtime.get_device_properties(device.index)
        return Platform("npu", properties.vector_core_num, ASCEND_910B.local_bytes, properties.cube_core_num)

    def new_graph(self) -> Any:
        return self.runtime.NPUGraph()

    def int8_matmul(self, x: torch.Tensor, weight: torch.Tensor, scales: torch.Tensor, out: torch.Tensor) -> None:
        out[0].copy_(self._torch_npu.npu_weight_quant_batchmatmul(x[0], weight[0].mT, scales))
