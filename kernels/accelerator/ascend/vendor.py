"""Ascend, as a Vendor."""

from typing import Any

import torch

from atb_py.kernels.accelerator.ascend import attention, caching, products, rope, rows, weights
from atb_py.kernels.accelerator.ascend.library import HALVES, torch_npu
from atb_py.kernels.accelerator.ascend.replaying import replaying
from atb_py.kernels.accelerator.vendor import Replaying, Vendor
from atb_py.kernels.coded import Coding
from atb_py.kernels.packing import Packing, Wishes
from atb_py.kernels.schedule import Schedule
from atb_py.tiling.accelerator import ASCEND_910B
from atb_py.tiling.base.platform import Platform
from atb_py.tiling.base.spec import DType, TensorSpec


class Ascend(Vendor):
    triton_advice = "install the triton-ascend that matches your CANN"
    collectives = "hccl"
    lowerings = {  # noqa: RUF012 (it is only read)
        "attention": attention.lower_attention,
        "elementwise": rows.lower_elementwise,
        "linear": products.lower_linear,
        "norm": rows.lower_norm,
        "reshape_and_cache": caching.lower_cache_write,
        "rope": rope.lower_rope,
        "swiglu": rows.lower_swiglu,
    }

    def __init__(self) -> None:
        self.runtime = torch_npu().npu

    def platform(self, device: torch.device) -> Platform:
        properties = self.runtime.get_device_properties(device.index)
        return Platform("npu", properties.vector_core_num, ASCEND_910B.local_bytes, properties.cube_core_num)

    def new_graph(self) -> Any:
        return self.runtime.NPUGraph()

    def packing(self, weight: TensorSpec, x: DType, wishes: Wishes, device: torch.device) -> Packing | None:
        return weights.packing(weight, x, wishes, device)

    def coded_packing(self, weight: TensorSpec, coding: Coding, x: DType, device: torch.device) -> Packing | None:
        return weights.coded_packing(weight, coding, x, device)

    def latent_widths(self, width: int, dtype: torch.dtype) -> tuple[int, ...]:
        return attention.LATENT if width == sum(attention.LATENT) and DType.of(dtype) in HALVES else (width,)

    def replaying(self, schedule: Schedule) -> Replaying:
        return replaying(schedule)
