"""The Params that torch_atb binds and atb-py does not implement. They can be made, and `Operation` refuses them."""

from atb_py.errors import AtbError
from atb_py.ops.base.param import Binding, Choice, Param


class RefusedParam(Param):
    def _bind(self) -> Binding:
        raise AtbError(f"{type(self).__name__.removesuffix('Param')} is not supported")


class LinearSparseParam(RefusedParam):
    """A matrix product with an int8 weight in the compressed format of the Ascend 310P."""

    transpose_a: bool = False
    transpose_b: bool = True
    tiling_k: int = 8
    tiling_n: int = 8


class RelayAttentionParam(RefusedParam):
    """Decoding with a shared prefix. PagedAttention shares one through the block table."""

    class MaskType(Choice):
        MASK_TYPE_UNDEFINED = 0
        MASK_TYPE_NORM = 1

    head_num: int = 0
    qk_scale: float = 1.0
    kv_head_num: int = 0
    mask_type: MaskType = MaskType.MASK_TYPE_UNDEFINED


class RazorFusionAttentionParam(RefusedParam):
    """Sparse attention over image and text tokens."""

    head_num: int = 1
    kv_head_num: int = 1
    qk_scale: float = 1.0
    razor_len: int = 0
    pre_tokens: int = 0
    next_tokens: int = 0
    tile_q: int = 0
    tile_kv: int = 0
    text_q_len: int = 0
    text_kv_len: int = 0
