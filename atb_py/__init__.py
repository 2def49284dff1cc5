"""Fused inference graphs from ATB-style operations. The names here are public; of the submodules, only `extend` is."""

# `x as x` is how type checkers are told of an export. Sorting would give each such name a line of its own.
# ruff: noqa: I001

from inspect import ismodule as _ismodule

from atb_py import extend as extend
from atb_py.calls.publishing import publish_all as _publish_all
from atb_py.compat import enums as _enums, pickles as _pickles
from atb_py.compat.builder import Builder as Builder, Node as Node
from atb_py.compat.enums import AclFormat as AclFormat
from atb_py.compat.graph_builder import GraphBuilder as GraphBuilder
from atb_py.compat.refused import LinearSparseParam as LinearSparseParam
from atb_py.compat.runtime import Prof as Prof, set_buffer_size as set_buffer_size
from atb_py.errors import AtbError as AtbError
from atb_py.graphs.torch_graph import graph as graph
from atb_py.graphs.operation import Operation as Operation
from atb_py.graphs.running.plan import Plan as Plan
from atb_py.graphs.tracing.custom_op import custom_op as custom_op
from atb_py.integrations.accelerate import accelerate as accelerate, restore as restore
from atb_py.models.decoder import Batch as Batch, Decoder as Decoder
from atb_py.models.llm import LLM as LLM
from atb_py.ops.attention.block_copy import BlockCopyParam as BlockCopyParam
from atb_py.ops.attention.dense_attention import attention as attention
from atb_py.ops.attention.dynamic_ntk import DynamicNTKParam as DynamicNTKParam
from atb_py.ops.attention.fa_update import FaUpdateParam as FaUpdateParam
from atb_py.ops.attention.kv_cache import KvCacheParam as KvCacheParam
from atb_py.ops.attention.latent_attention import latent_attention as latent_attention
from atb_py.ops.attention.mla_preprocess import MlaPreprocessParam as MlaPreprocessParam
from atb_py.ops.attention.multi_latent_attention import MultiLatentAttentionParam as MultiLatentAttentionParam
from atb_py.ops.attention.norm_rope_reshape import NormRopeReshapeParam as NormRopeReshapeParam
from atb_py.ops.attention.paged_attention import paged_attention as paged_attention
from atb_py.ops.attention.paged_attention_param import PagedAttentionParam as PagedAttentionParam
from atb_py.ops.attention.paged_cache_load import PagedCacheLoadParam as PagedCacheLoadParam
from atb_py.ops.attention.ragged_attention import self_attention as self_attention
from atb_py.ops.attention.razor_fusion_attention import RazorFusionAttentionParam as RazorFusionAttentionParam
from atb_py.ops.attention.relay_attention import RelayAttentionParam as RelayAttentionParam
from atb_py.ops.attention.reshape_and_cache import reshape_and_cache as reshape_and_cache
from atb_py.ops.attention.reshape_and_cache_params import (
    ReshapeAndCacheOmniParam as ReshapeAndCacheOmniParam,
    ReshapeAndCacheParam as ReshapeAndCacheParam,
    ReshapeAndCacheWithStrideParam as ReshapeAndCacheWithStrideParam,
)
from atb_py.ops.attention.ring_mla import RingMLAParam as RingMLAParam
from atb_py.ops.attention.rope import RopeParam as RopeParam, rope as rope
from atb_py.ops.attention.rope_q_concat import RopeQConcatParam as RopeQConcatParam
from atb_py.ops.attention.self_attention import SelfAttentionParam as SelfAttentionParam
from atb_py.ops.base.enums import (
    AclDataType as AclDataType,
    CommMode as CommMode,
    DynamicQuantType as DynamicQuantType,
    InputLayout as InputLayout,
    QuantType as QuantType,
)
from atb_py.ops.collectives.all_gather import AllGatherParam as AllGatherParam
from atb_py.ops.collectives.all_reduce import AllReduceParam as AllReduceParam
from atb_py.ops.collectives.all_to_all import AllToAllParam as AllToAllParam
from atb_py.ops.collectives.broadcast import BroadcastParam as BroadcastParam
from atb_py.ops.collectives.linear_parallel import LinearParallelParam as LinearParallelParam
from atb_py.ops.collectives.point_to_point import RecvParam as RecvParam, SendParam as SendParam
from atb_py.ops.collectives.reduce_scatter import ReduceScatterParam as ReduceScatterParam
from atb_py.ops.collectives.reduce_scatter_v import ReduceScatterVParam as ReduceScatterVParam
from atb_py.ops.collectives.uneven import (
    AllGatherVParam as AllGatherVParam,
    AllToAllVParam as AllToAllVParam,
    AllToAllVV2Param as AllToAllVV2Param,
)
from atb_py.ops.colwise_mul import ColwiseMulParam as ColwiseMulParam, colwise_mul as colwise_mul
from atb_py.ops.elementwise.activation import (
    ActivationParam as ActivationParam,
    ActivationType as ActivationType,
    activation as activation,
)
from atb_py.ops.elementwise.cumsum import CumsumParam as CumsumParam
from atb_py.ops.elementwise.elewise import ElewiseParam as ElewiseParam, elewise as elewise
from atb_py.ops.elementwise.fill import FillParam as FillParam
from atb_py.ops.elementwise.reduce import ReduceParam as ReduceParam
from atb_py.ops.elementwise.swiglu import swiglu as swiglu
from atb_py.ops.elementwise.where import WhereParam as WhereParam
from atb_py.ops.experts.fused_add_topk_div import FusedAddTopkDivParam as FusedAddTopkDivParam
from atb_py.ops.experts.gating import GatingParam as GatingParam
from atb_py.ops.experts.group_topk import GroupTopkParam as GroupTopkParam
from atb_py.ops.experts.grouped_linear import grouped_linear as grouped_linear
from atb_py.ops.experts.grouped_matmul_inplace_add import GroupedMatmulInplaceAddParam as GroupedMatmulInplaceAddParam
from atb_py.ops.experts.grouped_matmul_with_routing import (
    GroupedMatmulWithRoutingParam as GroupedMatmulWithRoutingParam,
)
from atb_py.ops.experts.int8_mlp import (
    GmmDeqSwigluQuantGmmDeqParam as GmmDeqSwigluQuantGmmDeqParam,
    MmDeqSwigluQuantMmDeqParam as MmDeqSwigluQuantMmDeqParam,
)
from atb_py.ops.experts.route import route as route
from atb_py.ops.linear.linear import LinearParam as LinearParam, linear as linear
from atb_py.ops.movement.as_strided import AsStridedParam as AsStridedParam
from atb_py.ops.movement.concat import ConcatParam as ConcatParam, concat as concat
from atb_py.ops.movement.gather import GatherParam as GatherParam, gather as gather
from atb_py.ops.movement.index_add import IndexAddParam as IndexAddParam
from atb_py.ops.movement.nonzero import NonzeroParam as NonzeroParam
from atb_py.ops.movement.onehot import OnehotParam as OnehotParam
from atb_py.ops.movement.repeat import RepeatParam as RepeatParam
from atb_py.ops.movement.scatter_elements import ScatterElementsV2Param as ScatterElementsV2Param
from atb_py.ops.movement.set_value import SetValueParam as SetValueParam
from atb_py.ops.movement.slice import SliceParam as SliceParam, slice as slice
from atb_py.ops.movement.split import SplitParam as SplitParam, split as split
from atb_py.ops.movement.transdata import TransdataParam as TransdataParam
from atb_py.ops.movement.transpose import TransposeParam as TransposeParam, transpose as transpose
from atb_py.ops.movement.unpad import UnpadParam as UnpadParam, unpad as unpad
from atb_py.ops.norm_rope_concat import (
    ConcatOrder as ConcatOrder,
    NormRopeConcatParam as NormRopeConcatParam,
    NormType as NormType,
    RopeType as RopeType,
    norm_rope_concat as norm_rope_concat,
)
from atb_py.ops.norms.cohere_layer_norm import CohereLayerNormParam as CohereLayerNormParam
from atb_py.ops.norms.gather_pre_rms_norm import GatherPreRmsNormParam as GatherPreRmsNormParam
from atb_py.ops.norms.layer_norm import LayerNormParam as LayerNormParam, layer_norm as layer_norm
from atb_py.ops.norms.norms_with_stride import (
    LayerNormWithStrideParam as LayerNormWithStrideParam,
    RmsNormWithStrideParam as RmsNormWithStrideParam,
)
from atb_py.ops.norms.rms_norm import RmsNormParam as RmsNormParam, rms_norm as rms_norm
from atb_py.ops.norms.softmax import SoftmaxParam as SoftmaxParam, softmax as softmax
from atb_py.ops.norms.swiglu_quant import SwigluQuantParam as SwigluQuantParam
from atb_py.ops.pad import PadParam as PadParam, pad as pad
from atb_py.ops.recurrent.causal_conv import causal_conv as causal_conv
from atb_py.ops.recurrent.gated_delta_rule import gated_delta_rule as gated_delta_rule
from atb_py.ops.rope_matrix import RopeMatrixParam as RopeMatrixParam, rope_matrix as rope_matrix
from atb_py.ops.sampling.multinomial import MultinomialParam as MultinomialParam
from atb_py.ops.sampling.sort import SortParam as SortParam
from atb_py.ops.sampling.topk_topp_sampling import TopkToppSamplingParam as TopkToppSamplingParam
from atb_py.ops.trig import TrigParam as TrigParam, trig as trig
from atb_py.tiling.base.spec import TensorSpec as TensorSpec

_publish_all(globals())

__all__ = [name for name, value in globals().items() if not name.startswith("_") and not _ismodule(value)]
__all__.append("extend")
__all__.sort(key=lambda name: (not name.isupper(), name))

# As in torch_atb, ACL_BF16 and its like need no class before them.
globals().update(_enums.MEMBERS)
__all__ += _enums.MEMBERS

_public = {name: globals()[name] for name in __all__}
_pickles.use_public_paths(_public)
_pickles.answer_former_paths(_public)
