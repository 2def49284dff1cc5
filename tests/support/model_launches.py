"""Plans at the sizes of real models, made from meta tensors, and the Triton functions that they would launch."""

from functools import partial

import torch
from coded_weights import quantized
from torch.nn.functional import gelu

import atb_py as atb
from atb_py.graphs.tracing.traced import record
from atb_py.kernels.accelerator.backend import kernel_named
from atb_py.kernels.accelerator.binding import bind
from atb_py.ops.sampling.choose import Choose
from atb_py.tiling.base.struct import Tiling
from atb_py.tiling.elementwise.elementwise import MAX_INPUTS

from simulated import ON_ASCEND

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def meta(dtype, *shape):
    return torch.empty(shape, dtype=dtype, device="meta")


ints = partial(meta, torch.int32)


def attention_block(dtype, heads, kv_heads, width, page, tokens=300, sequences=5):
    def block(qkv, gamma, cos, sin, keys, values, slots, table, lengths, starts):
        q, k, v = qkv.unflatten(1, (-1, width)).split([heads, kv_heads, kv_heads], 1)
        q, k = atb.rope(atb.rms_norm(q, gamma), atb.rms_norm(k, gamma), cos, sin)
        return atb.paged_attention(
            q, *atb.reshape_and_cache(k, v, keys, values, slots), table, lengths, query_start_loc=starts
        )

    floats = [meta(dtype, tokens, (heads + 2 * kv_heads) * width), meta(FP32, width), *[meta(FP32, tokens, width)] * 2]
    batch = [ints(tokens), ints(sequences, 256), ints(sequences), ints(sequences + 1)]
    return block, [*floats, *[meta(dtype, 4096, page, kv_heads, width)] * 2, *batch]


def decode(heads, kv_heads, width, page, sinks=False, **scoring):
    def step(q, keys, values, table, lengths, *own_sinks):
        return atb.paged_attention(q, keys, values, table, lengths, sinks=own_sinks[0] if sinks else None, **scoring)

    caches = [meta(BF16, 4096, page, kv_heads, width)] * 2
    return step, [meta(BF16, 4, heads, width), *caches, ints(4, 256), ints(4), *[meta(BF16, heads)] * sinks]


def latent_attention(heads, tokens):
    def step(q, cache, table, lengths, starts):
        return atb.latent_attention(q, cache, table, lengths, value_width=512, scale=0.1, query_start_loc=starts)

    return step, [meta(BF16, tokens, heads, 576), meta(BF16, 4096, 32, 1, 576), ints(4, 256), ints(4), ints(5)]


def rows(dtype, hidden, tokens=300):
    def layer(table, ids, residual, gamma, gate_up, starts):
        x = atb.gather(table, ids) + residual
        return x, atb.pad(atb.rms_norm(x, gamma), starts[1:] - starts[:-1]), atb.swiglu(gate_up)

    floats = [meta(dtype, tokens, hidden), meta(FP32, hidden), meta(dtype, tokens, 7 * hidden)]
    return layer, [meta(dtype, 128256, hidden), ints(tokens), *floats, ints(6)]


def layer_norm_and_softmax(dtype, hidden):
    def both(x, residual, gamma, beta):
        return atb.layer_norm(x + residual, gamma, beta), atb.softmax(x)

    return both, [*[meta(dtype, 300, hidden)] * 2, *[meta(dtype, hidden)] * 2]


def masked_attention(dtype, width, mask):
    return atb.attention, [*[meta(dtype, 2, 24, 1000, width)] * 3, meta(mask, 2, 1, 1000, 1000)]


def ragged_attention(dtype, width):
    return partial(atb.self_attention, causal=True), [*[meta(dtype, 900, 8, width)] * 3, ints(7)]


def alibi_attention():
    modes = {"calc_type": "pa_encoder", "mask_type": "mask_type_alibi_compress_sqrt", "clamp_type": 1}
    param = atb.SelfAttentionParam(head_num=8, **modes)
    return param, [*[meta(FP16, 900, 8, 128)] * 3, meta(FP16, 256, 256), ints(7), meta(FP32, 8)]


def rope_matrix(dtype, width):
    return atb.rope_matrix, [
        meta(dtype, 1, 24, 28800, width),
        meta(dtype, width, width),
        *[meta(dtype, 28800, width)] * 2,
    ]


def norm_rope_concat(dtype, width, norm, rope):
    affine = meta(dtype, 24 * width if "across" in norm else width)
    streams = [meta(dtype, 1, length, 24, width) for length in (4096, 512) for _ in "qkv"]
    param = atb.NormRopeConcatParam(norm, norm, rope, is_training=True)
    return param, [*streams, *[affine] * 8, *[meta(FP32, 4608, width)] * 2]


def gated_delta_net(dtype, key_heads, heads, depth, width, tokens=300, sequences=5):
    widths = [key_heads * depth, key_heads * depth, heads * width]

    def mixer(qkv, weight, a, b, a_log, dt_bias, inputs, state, *places):
        q, k, v = atb.causal_conv(qkv, weight, inputs, *places, silu=True)[0].split(widths, 1)
        q, k, v = q.unflatten(1, (-1, depth)), k.unflatten(1, (-1, depth)), v.unflatten(1, (-1, width))
        return atb.gated_delta_rule(q, k, v, a, b, a_log, dt_bias, state, *places)[0]

    floats = [meta(dtype, tokens, sum(widths)), meta(dtype, 4, sum(widths)), *[meta(dtype, tokens, heads)] * 2]
    states = [meta(FP32, 64, 3, sum(widths)), meta(FP32, 64, heads, depth, width)]
    return mixer, [*floats, *[meta(FP32, heads)] * 2, *states, ints(sequences + 1), ints(sequences), ints(sequences)]


def chain(*tensors):
    x, y, scale, *rest = tensors
    shared = (x * y - 0.25).tanh()
    return sum(rest, gelu(shared) * scale + (2 - shared).sqrt().sigmoid() / x.abs().exp().log().rsqrt() + y.bfloat16())


def rope_tables(positions, frequencies):
    angles = positions.float().unsqueeze(1) * frequencies
    return angles.cos(), angles.sin()


def routing(logits, bias, parts):
    weights, experts = atb.route(logits, 8, scores="sigmoid", bias=bias, groups=8, kept_groups=4, group_top=2)
    return (parts * weights[..., None]).sum(1), experts, *atb.route(logits, 6), *logits.topk(4)


def quantized_product(kind, depth):
    """A kernel is compiled for the weight's depth and coding, and not for its rows."""
    weight, _ = quantized(kind, 64, depth)
    return lambda x: atb.linear(x, weight), [meta(BF16, 300, depth)]


def quantized_embedding(kind):
    weight, _ = quantized(kind, 64, 4096)
    return lambda ids: atb.gather(weight, ids), [ints(300)]


def sampling(kind, last):
    param = atb.TopkToppSamplingParam(kind, log_probs_size=20)
    return param, [meta(FP16, 16, 151936), ints(16, 1), meta(FP16, 16, 1), last]


CUDA_KERNELS = {"expert_tiles", "product", "coded_rows", "scatter", "shortlist", "ranked_draw"}
CUDA_ONLY = {
    "experts": (
        partial(atb.grouped_linear, swiglu=True, limit=7.0),
        [meta(BF16, 300, 2048), meta(BF16, 128, 1536, 2048), ints(300, 8)],
    ),
    "product by 4 bits": quantized_product("4 bits", 4096),
    "product by 6 bits": quantized_product("6 bits", 4096),
    "product by e4m3": quantized_product("e4m3", 4096),
    "embedding in 4 bits": quantized_embedding("4 bits"),
    "embedding in 6 bits": quantized_embedding("6 bits"),
    "scatter": (atb.ScatterElementsV2Param(), [meta(BF16, 16, 151936), ints(16, 50), meta(BF16, 16, 50)]),
    "index add": (atb.IndexAddParam(1), [meta(BF16, 300, 4096), ints(900), meta(BF16, 900, 4096), meta(BF16, 1)]),
    "sampling by a uniform number": sampling(3, meta(FP32, 16, 1)),
    "sampling by noise": sampling(4, meta(FP16, 16, 151936)),
}
WORKLOADS = {
    "routing": (routing, [meta(BF16, 300, 256), meta(FP32, 256), meta(FP32, 300, 8, 7168)]),
    "attention, 9/3 heads of 64": attention_block(BF16, 9, 3, 64, 32),
    "attention, 32/32 heads of 80": attention_block(FP16, 32, 32, 80, 16),
    "attention, 32/8 heads of 128": attention_block(BF16, 32, 8, 128, 128),
    "attention, 16/8 heads of 256": attention_block(BF16, 16, 8, 256, 128),
    "attention, 16/1 heads of 256, fp32": attention_block(FP32, 16, 1, 256, 128),
    "decode, 32/8 heads of 128": decode(32, 8, 128, 16),
    "decode, 64/8 heads of 64, sinks": decode(64, 8, 64, 32, sinks=True, window=128),
    "decode, 8/4 heads of 256, soft cap": decode(8, 4, 256, 32, soft_cap=50.0),
    "latent attention, 16 heads": latent_attention(16, 300),
    "latent decode, 128 heads": latent_attention(128, 4),
    "block copy": (atb.BlockCopyParam(), [*[meta(BF16, 64, 32, 8, 128)] * 2, ints(3), ints(9), ints(3)]),
    "masked attention": masked_attention(BF16, 128, torch.bool),
    "masked attention of 64, fp32": masked_attention(FP32, 64, FP32),
    "attention with ALiBi and a clamp": alibi_attention(),
    "ragged attention": ragged_attention(FP16, 96),
    "ragged attention of 256": ragged_attention(BF16, 256),
    "delta net, 16/32 heads of 128": gated_delta_net(BF16, 16, 32, 128, 128),
    "delta net, 8/8 heads of 256, fp32": gated_delta_net(FP32, 8, 8, 256, 192),
    "rows of 576": rows(BF16, 576),
    "rows of 4096": rows(FP16, 4096),
    "rows of 16384, fp32": rows(FP32, 16384),
    "layer norm and softmax of 128": layer_norm_and_softmax(BF16, 128),
    "layer norm and softmax of 16384": layer_norm_and_softmax(FP32, 16384),
    "rope matrix of 128": rope_matrix(BF16, 128),
    "rope matrix of 256, fp32": rope_matrix(FP32, 256),
    "norm rope concat of 64": norm_rope_concat(FP16, 64, "layer_norm_affine", "half"),
    "norm rope concat of 128": norm_rope_concat(BF16, 128, "rms_norm_affine", "interleave"),
    "norm rope concat of 256": norm_rope_concat(FP32, 256, "layer_norm_affine_across_heads", "half"),
    "cache write": (atb.reshape_and_cache, [*[meta(BF16, 9, 8, 256)] * 2, *[meta(BF16, 64, 16, 8, 256)] * 2, ints(9)]),
    "rope": (atb.RopeParam(4), [*[meta(BF16, 300, 4096)] * 2, *[meta(BF16, 300, 128)] * 2, ints(1)]),
    "rope tables": (rope_tables, [ints(300), meta(FP32, 128)]),
    "trig": (atb.trig, [meta(FP32, 1 << 22)]),
    "colwise mul": (atb.colwise_mul, [meta(torch.complex64, 4096, 4096), meta(torch.complex64, 4096)]),
    "unpad": (atb.UnpadParam(), [meta(torch.int64, 64, 4096), ints(64, 1), meta(torch.int64, 1, 1), ints(64, 1)]),
    "chain": (chain, [meta(BF16, 300, 4096), meta(BF16, 4096), meta(FP32, 300, 1)]),
    "choices": (lambda x, y: torch.where(x > y, x.erf(), x.clamp(-1, 1)), [meta(BF16, 300, 4096)] * 2),
    "flat chain": (lambda x, y: (x * y).tanh(), [meta(BF16, 300_001)] * 2),
    "flat copy": (lambda x, y: torch.cat([x, y]), [meta(BF16, 300_001)] * 2),
    "sum with a transpose": (lambda x, y: x + y.permute(2, 1, 0), [meta(BF16, 96, 5, 4096), meta(BF16, 4096, 5, 96)]),
    "widest chain": (chain, [meta(FP32, 300, 4096)] * MAX_INPUTS),
    "choice of tokens": (lambda *tensors: record(Choose(), *tensors), [meta(BF16, 16, 151936), meta(FP32, 16, 5)]),
    "transposes": (lambda x: (x.transpose(1, 2), x.transpose(2, 3)), [meta(BF16, 2, 300, 24, 128)]),
    **({} if ON_ASCEND else CUDA_ONLY),
}


def calls(function, inputs):
    """The plan's Triton launches. None of its steps may be a torch reference."""
    operation = atb.graph(function) if callable(function) else atb.Operation(function)
    return calls_of(operation.setup(inputs))


def calls_of(plan):
    schedule = plan._schedule
    assert {task.kernel for task in schedule.tasks if not isinstance(task, Tiling)} <= {"torch: matmul"}
    tilings = [task for task in schedule.tasks if isinstance(task, Tiling)]
    return [call for tiling in tilings for call in bind(tiling, kernel_named(tiling.kernel), schedule.platform)]


def pointer_types(call):
    """Triton's names for the types of a call's pointers, in the order of its parameters."""
    short = {"float": "fp", "bfloat": "bf", "int": "i", "uint": "u"}
    types = {"t": "*i64", "workspace": "*fp32"}
    for name, pointer in call.pointers.items():
        types[name] = f"*{short[str(pointer.dtype).rstrip('0123456789')]}{8 * pointer.dtype.itemsize}"
    return {name: types[name] for name in call.function.arg_names if name in types}
