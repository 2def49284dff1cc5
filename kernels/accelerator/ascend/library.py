"""torch_npu, which is loaded on first use."""

import importlib
from typing import Any, ClassVar

from atb_py.errors import AtbError
from atb_py.tiling.base.spec import DType

HALVES = (DType.FLOAT16, DType.BFLOAT16)


def torch_npu() -> Any:
    try:
        return importlib.import_module("torch_npu")
    except ImportError as error:
        raise AtbError(f"device: npu needs CANN and atb-py's `npu` extra: {error}") from None


class Enqueuing:
    """A Python step that never waits for the device, so that a device graph may hold it."""

    only_enqueues: ClassVar[bool] = True
