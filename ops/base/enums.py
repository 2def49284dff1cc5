"""ATB's enums that several Params share."""

from atb_py.ops.base.param import Choice, unsupported
from atb_py.tiling.base.spec import FLOATS, DType


class AclDataType(Choice):
    """Ascend's element types, by their ACL numbers, for fields such as `out_data_type`. Each is also in `atb_py`.

    >>> atb.LinearParam(out_data_type="acl_bf16").out_data_type is atb.ACL_BF16
    True
    """

    ACL_DT_UNDEFINED = -1
    ACL_FLOAT = 0
    ACL_FLOAT16 = 1
    ACL_INT8 = 2
    ACL_INT32 = 3
    ACL_UINT8 = 4
    ACL_INT16 = 6
    ACL_UINT16 = 7
    ACL_UINT32 = 8
    ACL_INT64 = 9
    ACL_UINT64 = 10
    ACL_DOUBLE = 11
    ACL_BOOL = 12
    ACL_STRING = 13
    ACL_COMPLEX64 = 16
    ACL_COMPLEX128 = 17
    ACL_BF16 = 27
    ACL_INT4 = 29
    ACL_UINT1 = 30
    ACL_COMPLEX32 = 33


def dtype_of(field: str, value: AclDataType) -> DType:
    name = value.name.removeprefix("ACL_")
    name = {"FLOAT": "FLOAT32", "BF16": "BFLOAT16"}.get(name, name)
    if name not in DType.__members__:
        raise unsupported(field, value)
    return DType[name]


def float_dtype_of(field: str, value: AclDataType) -> DType:
    if (dtype := dtype_of(field, value)) not in FLOATS:
        raise unsupported(field, value)
    return dtype


def prefixed(prefix: str, member: int | str) -> int | str:
    """ATB's name for a member, given with or without its prefix."""
    return prefix + member.upper().removeprefix(prefix) if isinstance(member, str) else member


class InputLayout(Choice):
    """The order of attention's axes: batch, tokens, heads and width (BSND), or with the heads before the tokens.

    >>> atb.SelfAttentionParam(input_layout="type_bnsd").input_layout.name
    'TYPE_BNSD'
    """

    TYPE_BSND = 0
    TYPE_BNSD = 1


class QuantType(Choice):
    """What a norm quantizes its result to. As in ATB, only int8 is accepted.

    >>> param = atb.RmsNormParam("rms_norm_norm")
    >>> param.norm_param.quant_type = atb.QuantType.QUANT_INT8
    """

    QUANT_UNQUANT = 0
    QUANT_INT4 = 1
    QUANT_INT8 = 2
    QUANT_INT16 = 3
    QUANT_FLOAT8 = 4
    QUANT_FLOAT16 = 5


class DynamicQuantType(Choice):
    """How a norm finds each row's int8 scale from its values, if it does.

    >>> atb.RmsNormParam().norm_param.dynamic_quant_type.name
    'DYNAMIC_QUANT_UNDEFINED'
    """

    DYNAMIC_QUANT_UNDEFINED = 0
    DYNAMIC_QUANT_SYMMETRIC = 1
    DYNAMIC_QUANT_ASYMMETRIC = 2


class CommMode(Choice):
    """Whether a collective's ranks are processes or threads. Threads are refused.

    >>> atb.AllReduceParam().comm_mode.name
    'COMM_MULTI_PROCESS'
    """

    COMM_UNDEFINED = -1
    COMM_MULTI_PROCESS = 0
    COMM_MULTI_THREAD = 1


class AttentionQuantType(Choice):
    TYPE_QUANT_UNQUANT = 0
    TYPE_DEQUANT_FUSION = 1
    TYPE_QUANT_QKV_OFFLINE = 2
    TYPE_QUANT_QKV_ONLINE = 3


class LatentCacheMode(Choice):
    KVCACHE = 0
    KROPE_CTKV = 1
    INT8_NZCACHE = 2
    NZCACHE = 3

    @property
    def is_nz(self) -> bool:
        return self.name.endswith("NZCACHE")


class AttentionScaleType(Choice):
    SCALE_TYPE_TOR = 0
    SCALE_TYPE_LOGN = 1
    SCALE_TYPE_MAX = 2
