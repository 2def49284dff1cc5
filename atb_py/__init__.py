"""Fused inference graphs from ATB-style operations. The names here are public; the submodules are not."""

from atb_py.compat import enums as _enums
from atb_py.compat.builder import Builder, Node
from atb_py.compat.enums import AclFormat
from atb_py.compat.graph_builder import GraphBuilder
from atb_py.compat.refused import LinearSparseParam, RazorFusionAttentionParam, RelayAttentionParam
from atb_py.compat.runtime import Prof, set_buffer_size
from atb_py.errors import AtbError
from atb_py.functional.attention import attention, paged_attention, reshape_and_cache, rope, self_attention
from atb_py.functional.experts import grouped_linear, route
from atb_py.functional.headline import colwise_mul, norm_rope_concat, pad, rope_matrix, trig, unpad
from atb_py.functional.layers import activation, elewise, layer_norm, linear, rms_norm, softmax, swiglu
from atb_py.functional.shapes import concat, gather, slice, split, transpose
from atb_py.graphs.function_graph import graph
from atb_py.graphs.operation import Operation
from atb_py.graphs.running.plan import Plan
from atb_py.graphs.tracing.custom_op import custom_op
from atb_py.integrations import capture  # noqa: F401 (registers torch.ops.atb_py)
from atb_py.integrations.accelerate import accelerate, restore
from atb_py.models.decoder import Batch, Decoder
from atb_py.models.llm import LLM
from atb_py.ops.attention.block_copy import BlockCopyParam
from atb_py.ops.attention.dynamic_ntk import DynamicNTKParam
from atb_py.ops.attention.fa_update import FaUpdateParam
from atb_py.ops.attention.paged_attention_param import PagedAttentionParam
from atb_py.ops.attention.reshape_and_cache import ReshapeAndCacheParam
from atb_py.ops.attention.rope import RopeParam
from atb_py.ops.attention.self_attention import SelfAttentionParam
from atb_py.ops.base.enums import AclDataType, CommMode, DynamicQuantType, InputLayout, QuantType
from atb_py.ops.collectives.all_gather import AllGatherParam
from atb_py.ops.collectives.all_reduce import AllReduceParam
from atb_py.ops.collectives.all_to_all import AllToAllParam
from atb_py.ops.collectives.broadcast import BroadcastParam
from atb_py.ops.collectives.linear_parallel import LinearParallelParam
from atb_py.ops.collectives.reduce_scatter import ReduceScatterParam
from atb_py.ops.collectives.reduce_scatter_v import ReduceScatterVParam
from atb_py.ops.colwise_mul import ColwiseMulParam
from atb_py.ops.elementwise.activation import ActivationParam, ActivationType
from atb_py.ops.elementwise.cumsum import CumsumParam
from atb_py.ops.elementwise.elewise import ElewiseParam
from atb_py.ops.elementwise.fill import FillParam
from atb_py.ops.elementwise.reduce import ReduceParam
from atb_py.ops.elementwise.where import WhereParam
from atb_py.ops.experts.gating import GatingParam
from atb_py.ops.experts.group_topk import GroupTopkParam
from atb_py.ops.linear.linear import LinearParam
from atb_py.ops.movement.as_strided import AsStridedParam
from atb_py.ops.movement.concat import ConcatParam
from atb_py.ops.movement.gather import GatherParam
from atb_py.ops.movement.slice import SliceParam
from atb_py.ops.movement.split import SplitParam
from atb_py.ops.movement.transpose import TransposeParam
from atb_py.ops.movement.unpad import UnpadParam
from atb_py.ops.norm_rope_concat import ConcatOrder, NormRopeConcatParam, NormType, RopeType
from atb_py.ops.norms.layer_norm import LayerNormParam
from atb_py.ops.norms.rms_norm import RmsNormParam
from atb_py.ops.norms.softmax import SoftmaxParam
from atb_py.ops.pad import PadParam
from atb_py.ops.rope_matrix import RopeMatrixParam
from atb_py.ops.sampling.multinomial import MultinomialParam
from atb_py.ops.sampling.sort import SortParam
from atb_py.ops.sampling.topk_topp_sampling import TopkToppSamplingParam
from atb_py.ops.trig import TrigParam
from atb_py.tiling.base.spec import TensorSpec

__all__ = [
    "LLM",
    "AclDataType",
    "AclFormat",
    "ActivationParam",
    "ActivationType",
    "AllGatherParam",
    "AllReduceParam",
    "AllToAllParam",
    "AsStridedParam",
    "AtbError",
    "Batch",
    "BlockCopyParam",
    "BroadcastParam",
    "Builder",
    "ColwiseMulParam",
    "CommMode",
    "ConcatOrder",
    "ConcatParam",
    "CumsumParam",
    "Decoder",
    "DynamicNTKParam",
    "DynamicQuantType",
    "ElewiseParam",
    "FaUpdateParam",
    "FillParam",
    "GatherParam",
    "GatingParam",
    "GraphBuilder",
    "GroupTopkParam",
    "InputLayout",
    "LayerNormParam",
    "LinearParallelParam",
    "LinearParam",
    "LinearSparseParam",
    "MultinomialParam",
    "Node",
    "NormRopeConcatParam",
    "NormType",
    "Operation",
    "PadParam",
    "PagedAttentionParam",
    "Plan",
    "Prof",
    "QuantType",
    "RazorFusionAttentionParam",
    "ReduceParam",
    "ReduceScatterParam",
    "ReduceScatterVParam",
    "RelayAttentionParam",
    "ReshapeAndCacheParam",
    "RmsNormParam",
    "RopeMatrixParam",
    "RopeParam",
    "RopeType",
    "SelfAttentionParam",
    "SliceParam",
    "SoftmaxParam",
    "SortParam",
    "SplitParam",
    "TensorSpec",
    "TopkToppSamplingParam",
    "TransposeParam",
    "TrigParam",
    "UnpadParam",
    "WhereParam",
    "accelerate",
    "activation",
    "attention",
    "colwise_mul",
    "concat",
    "custom_op",
    "elewise",
    "gather",
    "graph",
    "grouped_linear",
    "layer_norm",
    "linear",
    "norm_rope_concat",
    "pad",
    "paged_attention",
    "reshape_and_cache",
    "restore",
    "rms_norm",
    "rope",
    "rope_matrix",
    "route",
    "self_attention",
    "set_buffer_size",
    "slice",
    "softmax",
    "split",
    "swiglu",
    "transpose",
    "trig",
    "unpad",
]

# As in torch_atb, ACL_BF16 and its like need no class before them.
globals().update(_enums.MEMBERS)
__all__ += _enums.MEMBERS
