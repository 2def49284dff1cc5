"""The enums that torch_atb has at module level, whose members are attributes of the module too."""

from atb_py.ops.base.enums import AclDataType, CommMode, DynamicQuantType, InputLayout, QuantType
from atb_py.ops.base.param import Choice
from atb_py.ops.elementwise.activation import ActivationType


class AclFormat(Choice):
    """Ascend's tensor layouts, by their ACL numbers. No Param takes one: tensors here are always in ND.

    >>> int(atb.ACL_FORMAT_ND)
    2
    """

    ACL_FORMAT_UNDEFINED = -1
    ACL_FORMAT_NCHW = 0
    ACL_FORMAT_NHWC = 1
    ACL_FORMAT_ND = 2
    ACL_FORMAT_NC1HWC0 = 3
    ACL_FORMAT_FRACTAL_Z = 4
    ACL_FORMAT_NC1HWC0_C04 = 12
    ACL_FORMAT_HWCN = 16
    ACL_FORMAT_NDHWC = 27
    ACL_FORMAT_FRACTAL_NZ = 29
    ACL_FORMAT_NCDHW = 30
    ACL_FORMAT_NDC1HWC0 = 32
    ACL_FRACTAL_Z_3D = 33


MEMBERS: dict[str, Choice] = {
    member.name: member
    for enum in (AclDataType, AclFormat, ActivationType, CommMode, DynamicQuantType, InputLayout, QuantType)
    for member in enum
}
