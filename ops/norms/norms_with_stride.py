"""RmsNormWithStride and LayerNormWithStride: the plain norms, of a view."""

from atb_py.ops.base.param import Binding
from atb_py.ops.movement.with_strides import with_strides
from atb_py.ops.norms.layer_norm import LayerNormParam
from atb_py.ops.norms.rms_norm import RmsNormParam


class RmsNormWithStrideParam(RmsNormParam):
    """The inputs of RmsNorm, then x's strides [rank] and offset [1] -> the results of RmsNorm.

    x is the view that they describe. Strides that are neither its own nor a contiguous tensor's are refused.

    >>> x, param = ones(4, 16)[:, :8], atb.RmsNormWithStrideParam("rms_norm_norm")
    >>> atb.Operation(param).forward([x, ones(8), tensor(x.stride()), tensor([0])])[0].shape
    torch.Size([4, 8])
    """

    def _bind(self) -> Binding:
        return with_strides(super()._bind(), "x")


class LayerNormWithStrideParam(LayerNormParam):
    """The inputs of LayerNorm, then x's strides [rank] and offset [1] -> the results of LayerNorm.

    x is the view that they describe. Strides that are neither its own nor a contiguous tensor's are refused.

    >>> x, param = ones(4, 16)[:, :8], atb.LayerNormWithStrideParam("layer_norm_norm", {"begin_norm_axis": 1})
    >>> atb.Operation(param).forward([x, ones(8), zeros(8), tensor(x.stride()), tensor([0])])[0].shape
    torch.Size([4, 8])
    """

    def _bind(self) -> Binding:
        return with_strides(super()._bind(), "x")
