"""GPT-Neo, BLOOM and MPT are older than transformers' attention interface, so these bring them to it."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from atb_py.errors import expect
from atb_py.models.families.traced.attention import Mask, attention
from atb_py.models.families.traced.derived import Derived
from atb_py.models.families.traced.run import current_run


def install(module: Any) -> dict[str, Derived]:
    name = type(module).__name__
    if name == "MptModel":
        _check_mpt(module.config.attn_config)
    elif name in _METHODS:
        method, ours = _METHODS[name]
        setattr(module, method, partial(ours, module))
    return {}


def _gpt_neo(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> tuple[Tensor, None]:
    window = module.config.window_size if module.attention_type == "local" else None
    return attention(module, q, k, v, Mask(window, mask.is_causal), scaling=1.0)[0].transpose(1, 2), None


def _bloom(module: Any, x: Tensor, residual: Tensor, *, attention_mask: Mask, **_: Any) -> tuple[Tensor, None]:
    from transformers.models.bloom.modeling_bloom import build_alibi_tensor

    q, k, v = module._reshape(module.query_key_value(x))
    slopes = build_alibi_tensor(torch.ones(1, 2, device=x.device), module.num_heads, torch.float32)[:, 0, 1]
    return residual + module.dense(_attend(module, q, k, v, attention_mask, module.inv_norm_factor, slopes)), None


def _mpt(module: Any, x: Tensor, *, position_bias: Tensor, attention_mask: Mask, **_: Any) -> tuple[Tensor, None]:
    qkv = module.Wqkv(x)
    qkv = qkv.clamp(-module.clip_qkv, module.clip_qkv) if module.clip_qkv else qkv
    q, k, v = (part.view(-1, module.n_heads, 1, module.head_dim) for part in qkv.chunk(3, 2))
    slopes = -position_bias[:, 0, -2]  # the bias of the key before the last
    return module.out_proj(_attend(module, q, k, v, attention_mask, module.softmax_scale, slopes)), None


def _attend(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float, slopes: Tensor) -> Tensor:
    k, v = current_run.get().cache.update(k, v)
    return attention(module, q, k, v, mask, scaling=scale, alibi_slopes=slopes)[0].flatten(2)


def _check_mpt(config: Any) -> None:
    """transformers declares these, but always computes the same."""
    for name, value in {"alibi": True, "alibi_bias_max": 8, "prefix_lm": False}.items():
        expect(getattr(config, name) == value, f"attn_config.{name}", value, getattr(config, name))


_METHODS: dict[str, tuple[str, Any]] = {
    "GPTNeoSelfAttention": ("_attn", _gpt_neo),
    "BloomAttention": ("forward", _bloom),
    "MptAttention": ("forward", _mpt),
}
