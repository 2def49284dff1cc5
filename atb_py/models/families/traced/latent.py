"""DeepSeek's attention, and that of its kin: only the latent is cached, and all heads share one pass over it.

A head's key is K c for the token's latent c, so q . K c = (K' q) . c. Its value V c likewise goes behind the sum.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3Attention

from atb_py.errors import AtbError
from atb_py.models.families.step import LayerSpec
from atb_py.models.families.traced.copies import is_copy
from atb_py.models.families.traced.derived import Derived
from atb_py.models.families.traced.run import current_run
from atb_py.models.stored import Stored
from atb_py.ops.attention.latent_attention import latent_attention
from atb_py.ops.attention.reshape_and_cache import reshape_and_cache
from atb_py.ops.experts.grouped_linear import grouped_linear


def install(module: Any) -> dict[str, Derived]:
    expands = is_copy(getattr(type(module), "expand_kv", None), DeepseekV3Attention.expand_kv)
    if not expands or module.kv_b_proj.bias is not None:
        return {}
    module.expand_kv = _unexpanded
    keys, values, rank = module.qk_nope_head_dim, module.v_head_dim, module.kv_b_proj.in_features
    heads = module.kv_b_proj.out_features // (keys + values)
    return {
        "key_up": Derived("kv_b_proj.weight", (heads, rank, keys), partial(_key_up, heads, keys)),
        "value_up": Derived("kv_b_proj.weight", (heads, values, rank), partial(_value_up, heads, values)),
    }


def _unexpanded(latent: Tensor, rotated: Tensor) -> tuple[Tensor, Tensor]:
    return latent, rotated


def _key_up(heads: int, width: int, both: Stored) -> Stored:
    floats = both.widen("latent attention reads its keys' projection transposed")
    return floats.map_rows((heads, both.shape[1], width), lambda rows: rows.unflatten(0, (heads, -1))[:, :width].mT)


def _value_up(heads: int, width: int, both: Stored) -> Stored:
    both = both if both.order is None else both.widen("latent attention takes no activation order")
    return both.map_rows((heads, width, both.shape[1]), lambda rows: rows.unflatten(0, (heads, -1))[:, -width:])


def is_absorbed(module: torch.nn.Module) -> bool:
    return vars(module).get("expand_kv") is _unexpanded


def store(latent: Tensor, rotated: Tensor, window: int | None) -> Sequence[Tensor]:
    """A device may keep the rotated columns in a cache of their own."""
    run = current_run.get()
    caches = run.keep(LayerSpec(((1, latent.shape[2] + rotated.shape[2]),), window=window))
    if len(caches) == 2:
        return run.step.store(caches, latent, rotated, window)
    return reshape_and_cache(torch.cat([latent, rotated], 2), None, caches[0], None, run.step.places(window)[1])


def attend(module: Any, q: Tensor, caches: Sequence[Tensor], window: int | None, scale: float, **others: Any) -> Tensor:
    for name in others:
        raise AtbError(f"its latent attention takes {name}")
    step, (heads, rank, plain) = current_run.get().step, module.key_up.shape
    own = torch.arange(heads, dtype=torch.int32, device=q.device).expand(q.shape[0], heads)
    q, rotated = grouped_linear(q[..., :plain], module.key_up, own), q[..., plain:]
    if len(caches) == 2:
        mixed = step.attend(q, caches[0], caches[0], window, scale=scale, q_rope=rotated, k_rope=caches[1])
    else:
        q, table, batch = torch.cat([q, rotated], 2), step.places(window)[0], step.batch
        options: dict[str, Any] = {"scale": scale, "query_start_loc": batch.query_start_loc, "window": window}
        mixed = latent_attention(q, caches[0], table, batch.seq_lens, value_width=rank, **options)
    values: Tensor = grouped_linear(mixed, module.value_up, own)
    return values
