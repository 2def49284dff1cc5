"""Stand-ins for torch_npu's operators, written from the documentation in its wheel: the limits, then the formula."""

import math

import torch
from torch.nn import functional as F

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)
ANY_DISTANCE = 2**31 - 1
_NIBBLES = torch.tensor([0, 16, 4, 20, 8, 24, 12, 28])


def _alike(allowed, *tensors):
    assert tensors[0].dtype in allowed
    assert len({x.dtype for x in tensors if x is not None}) == 1
    assert all(x.numel() for x in tensors if x is not None)


def _contiguous(*tensors):
    assert all(x.is_contiguous() for x in tensors if x is not None)


def npu_rms_norm(x, gamma, epsilon=1e-6):
    _alike(FLOATS, x, gamma)
    assert 2 <= x.dim() <= 8
    assert gamma.shape == x.shape[-1:]
    rstd = (x.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (x * rstd * gamma).to(x.dtype), rstd


def npu_add_rms_norm(x1, x2, gamma, epsilon=1e-6):
    """The wheel has no page on it, so it is held to the limits of the plain norm, and rounds its sum first."""
    _alike(FLOATS, x1, x2)
    assert x1.shape == x2.shape
    return *npu_rms_norm(x1 + x2, gamma, epsilon), x1 + x2


def npu_swiglu(x, dim=-1):
    _alike(FLOATS, x)
    gate, up = x.float().chunk(2, dim)
    return (F.silu(gate) * up).to(x.dtype)


def npu_apply_rotary_pos_emb(query, key, cos, sin):
    _alike(FLOATS, query, key, cos, sin)
    batch, tokens, _, width = query.shape
    assert width in (64, 128)
    assert (*key.shape[:2], key.shape[3]) == (batch, tokens, width)
    assert cos.shape == sin.shape == (batch, tokens, 1, width)
    for x in (query, key):
        first, second = x.float().chunk(2, -1)
        x.copy_(x.float() * cos + torch.cat([-second, first], -1) * sin)
    return query, key


def npu_scatter_nd_update_(target, indices, updates):
    _alike(FLOATS, target, updates)
    assert indices.dtype in (torch.int32, torch.int64)
    assert indices.shape[1:] and indices.shape[-1] == 1  # noqa: PT018
    assert updates.shape == indices.shape[:-1] + target.shape[1:]
    assert 0 <= indices.min() <= indices.max() < len(target)
    target[indices[..., 0]] = updates
    return target


def npu_convert_weight_to_int4pack(weight):
    """The real order within a word is not documented, so this one is unlike any of the library's own."""
    assert (weight.dtype, weight.dim(), weight.shape[1] % 8) == (torch.int32, 2, 0)
    assert -8 <= weight.min() <= weight.max() <= 7
    _contiguous(weight)
    return ((weight.unflatten(1, (-1, 8)) & 15) << _NIBBLES).sum(2).int()


def _unpacked(words):
    """Along the last axis."""
    return (((words[..., None] >> _NIBBLES & 15) ^ 8) - 8).flatten(-2)


def npu_weight_quant_batchmatmul(x, weight, scale, offset=None, _scale=None, _shift=None, bias=None, group=0):
    _alike(HALVES, x, scale, offset)
    _contiguous(x, weight.t(), scale.t(), offset if offset is None else offset.t(), bias)
    (_, depth), columns = x.shape, weight.shape[1]
    assert max(depth, columns) <= 65535
    assert bias is None or bias.dtype == (torch.float16 if x.dtype == torch.float16 else torch.float32)
    assert weight.dtype in (torch.int8, torch.int32)
    assert not group or (group % 32 == 0 and 32 <= group < depth)
    assert scale.shape == (-(-depth // (group or depth)), columns)
    assert offset is None or offset.shape == scale.shape
    numbers = _unpacked(weight.T).T if weight.dtype == torch.int32 else weight
    weight = _dequantized(numbers, scale, torch.zeros_like(scale) if offset is None else offset, group or depth)
    return F.linear(x.float(), weight.T, None if bias is None else bias.float()).to(x.dtype)


def _dequantized(numbers, scale, offset, group):
    scale, offset = (x.float().repeat_interleave(group, -2)[..., : numbers.shape[-2], :] for x in (scale, offset))
    return (numbers + offset) * scale


def npu_grouped_matmul(x, weight, *, group_list, split_item, group_type, antiquant_scale=None, antiquant_offset=None):
    [x], [weight], ends = x, weight, group_list.tolist()
    assert (x.dim(), weight.dim(), group_list.dtype, split_item, group_type) == (2, 3, torch.int64, 2, 0)
    assert len(ends) == len(weight) <= 1024
    assert [0, *ends] == sorted([0, *ends])
    assert ends[-1] == len(x)
    assert x.shape[1] < 65536
    _contiguous(x, weight if weight.dtype == torch.int32 else weight.mT)
    if weight.dtype in (torch.int8, torch.int32):
        [scale], [offset] = antiquant_scale, antiquant_offset
        _alike(HALVES, x, scale, offset)
        _contiguous(scale, offset)
        assert scale.dim() == 2 or weight.dtype == torch.int32, "int8 has no groups"
        weight = _unpacked(weight) if weight.dtype == torch.int32 else weight
        assert scale.shape == offset.shape == (len(weight), *scale.shape[1:-1], weight.shape[2])
        scale, offset = (factor.view(len(weight), -1, weight.shape[2]) for factor in (scale, offset))
        assert x.shape[1] % scale.shape[1] == 0
        weight = _dequantized(weight, scale, offset, x.shape[1] // scale.shape[1])
    else:
        _alike(FLOATS, x, weight)
    parts = zip(x.float().tensor_split(ends[:-1]), weight.float(), strict=True)
    return [torch.cat([rows @ matrix for rows, matrix in parts]).to(x.dtype)]


def npu_fused_infer_attention_score_v2(
    query,
    key,
    value,
    *,
    input_layout,
    num_query_heads=1,
    num_key_value_heads=0,
    softmax_scale=1.0,
    query_rope=None,
    key_rope=None,
    atten_mask=None,
    actual_seq_kvlen=None,
    block_table=None,
    block_size=0,
    sparse_mode=0,
    pre_tokens=ANY_DISTANCE,
    next_tokens=ANY_DISTANCE,
):
    _alike(HALVES, query, key, value, query_rope, key_rope)
    _contiguous(query, key, value, query_rope, key_rope, atten_mask, block_table)
    batch, heads, queries, width = query.shape
    kv_heads = num_key_value_heads or heads
    assert (input_layout, num_query_heads, heads % kv_heads, key.shape) == ("BNSD", heads, 0, value.shape)
    assert batch <= 65536 and heads <= 256 and width <= 512 and width % 16 == 0  # noqa: PT018
    if query_rope is None:
        assert key_rope is None
        assert heads // kv_heads <= 64
    else:
        assert (width, query_rope.shape, kv_heads, key_rope.shape[-1]) == (512, (batch, heads, queries, 64), 1, 64)
        assert heads in (1, 2, 4, 8, 16, 32, 64, 128)
        assert (queries, sparse_mode, atten_mask) == (1, 0, None)
        assert block_size in (16, 128)
        query, key = torch.cat([query, query_rope], -1), torch.cat([key, key_rope], -1)
    if block_table is None:
        assert (key.shape[:2], actual_seq_kvlen) == ((batch, kv_heads), None)
        keys, values = key, value
    else:
        _check_pages(queries, value, kv_heads, block_table, block_size, actual_seq_kvlen, atten_mask)
        keys, values = (_sequences(x, kv_heads, block_table, actual_seq_kvlen) for x in (key, value))
    out = torch.full((batch, heads, queries, width), math.nan)  # what a sequence without keys gives is not documented
    for b, (k, v) in enumerate(zip(keys, values, strict=True)):
        assert queries > 1 or k.shape[1] <= 262144
        k, v = (x.float().repeat_interleave(heads // kv_heads, 0) for x in (k, v))
        hidden = _hidden(b, queries, k.shape[1], atten_mask, sparse_mode, pre_tokens, next_tokens)
        if k.shape[1]:
            out[b] = (query[b].float() @ k.mT * softmax_scale).masked_fill(hidden, -math.inf).softmax(-1) @ v
    return out.to(query.dtype), torch.zeros(0)


def _check_pages(queries, cache, kv_heads, table, size, lengths, mask):
    assert 0 < size <= 512 and size % (16 if queries == 1 else 128) == 0  # noqa: PT018
    assert cache.shape[1:-1] == ((size,) if cache.dim() == 3 else (kv_heads, size))
    assert cache.numel() < 2**31
    assert cache.shape[-1] <= 65535
    assert (table.dtype, table.dim(), len(table)) == (torch.int32, 2, len(lengths))
    assert 0 <= min(lengths) <= max(lengths) <= table.shape[1] * size
    assert sum(-(-length // size) for length in lengths) <= len(cache)
    assert 0 <= table.min() <= table.max() < len(cache)
    assert mask is None or mask.shape[-1] >= table.shape[1] * size


def _sequences(cache, kv_heads, table, lengths):
    """Each as [heads, keys, width]."""
    pages = cache.unflatten(2, (kv_heads, -1)) if cache.dim() == 3 else cache.transpose(1, 2)
    return [pages[row].flatten(0, 1)[:length].transpose(0, 1) for row, length in zip(table, lengths, strict=True)]


def _hidden(b, queries, keys, mask, sparse_mode, before, after):
    if queries == 1 or not sparse_mode:  # for one query, the mode is ignored
        assert mask is None or (mask.dtype, mask.shape[1:3]) == (torch.bool, (1, queries))
        return torch.tensor(False) if mask is None else mask[b, :, :, :keys]
    assert sparse_mode in (3, 4)
    assert torch.equal(mask, torch.ones(2048, 2048, dtype=torch.bool).triu(1))
    assert keys >= queries
    behind = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
    return behind < 0 if sparse_mode == 3 else (behind > before) | (-behind > after)
