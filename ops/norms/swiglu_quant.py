"""SwigluQuant: SwiGLU, and int8 with a scale for each row, in one pass."""

from atb_py.ops.base.param import Binding, Choice, Param
from atb_py.ops.norms.to_int8 import DynamicToInt8


class SwigluQuantParam(Param):
    """x [T, 2n] -> int8 [T, n] and fp32 scales [T], whose product is silu(x[:, :n]) * x[:, n:].

    >>> codes, scales = atb.Operation(atb.SwigluQuantParam()).forward([tensor([[20.0, 20.0, 4.0, -1.0]])])
    >>> codes
    tensor([[127, -32]], dtype=torch.int8)
    """

    class QuantType(Choice):
        QUANT_TYPE_PER_TOKEN = 0

    quant_type: QuantType = QuantType.QUANT_TYPE_PER_TOKEN

    def _bind(self) -> Binding:
        return Binding(DynamicToInt8(swiglu=True), DynamicToInt8.inputs)
