"""The layers that keep a state in the place of keys and values: Gated DeltaNet, and LFM2's short convolution.

Each keeps its own projections and its own norm, and only what looks back at earlier tokens is replaced.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.activations import ACT2FN

from atb_py.errors import AtbError
from atb_py.graphs.tracing.dispatch import paused
from atb_py.models.families.step import LayerSpec
from atb_py.models.families.traced.copies import copies
from atb_py.models.families.traced.derived import Derived
from atb_py.models.families.traced.run import current_run
from atb_py.ops.movement.gather import gather
from atb_py.ops.recurrent.causal_conv import causal_conv
from atb_py.ops.recurrent.gated_delta_rule import gated_delta_rule


def install(module: Any) -> dict[str, Derived]:
    convolves = any(isinstance(child, torch.nn.Conv1d) for child in module.children())
    for original, ours in _ORIGINALS.items():
        if convolves and copies(module, *original):
            module.forward = partial(_forward, ours, module)
            break
    return {}


def _forward(
    ours: Callable[[Any, Tensor], Tensor],
    module: Any,
    hidden_states: Tensor,
    _cache: object = None,
    attention_mask: object = None,
    **_: object,
) -> Tensor:
    if attention_mask is not None:
        raise AtbError("its recurrent layers take a mask")
    return ours(module, hidden_states)


def _qwen3_5(module: Any, x: Tensor) -> Tensor:
    qkv, z, b, a = module.in_proj_qkv(x), module.in_proj_z(x), module.in_proj_b(x), module.in_proj_a(x)
    y: Tensor = module.out_proj(_delta_net(module, module.norm, qkv, z, a, b))
    return y


def _qwen3_next(module: Any, x: Tensor) -> Tensor:
    """Its projections give all that belongs to a key head side by side."""
    groups, each = module.num_k_heads, module.num_v_heads // module.num_k_heads
    widths = [module.head_k_dim] * 2 + [each * module.head_v_dim] * 2
    qkv, z = _by_kind(module.in_proj_qkvz(x), groups, widths).split([module.conv_dim, module.value_dim], 1)
    b, a = _by_kind(module.in_proj_ba(x), groups, [each] * 2).chunk(2, 1)
    y: Tensor = module.out_proj(_delta_net(module, module.norm, qkv, z, a, b))
    return y


def _by_kind(x: Tensor, groups: int, widths: list[int]) -> Tensor:
    """Each group of columns holds a part of each width. One gather puts the like parts of all groups together."""
    run = math.gcd(*widths)
    with paused():
        places = torch.arange(groups * sum(widths) // run, device=x.device).view(groups, -1)
        order = torch.cat([part.flatten() for part in places.split([width // run for width in widths], 1)])
    return gather(x.flatten(1).unflatten(1, (-1, run)), order, axis=1).flatten(1)


def _olmo_hybrid(module: Any, x: Tensor) -> Tensor:
    qkv = torch.cat([module.q_proj(x), module.k_proj(x), module.v_proj(x)], -1)
    gates, max_beta = (module.g_proj(x), module.a_proj(x), module.b_proj(x)), 2.0 if module.allow_neg_eigval else 1.0
    y: Tensor = module.o_proj(_delta_net(module, module.o_norm, qkv, *gates, max_beta=max_beta))
    return y


def _lfm2(module: Any, x: Tensor) -> Tensor:
    before, after, x = module.in_proj(x).flatten(1).chunk(3, 1)
    [inputs] = current_run.get().keep(LayerSpec(states=(_inputs_kept(module.conv),)))
    y: Tensor = module.out_proj((after * _convolve(module.conv, before * x, inputs, None)).unsqueeze(1))
    return y


_ORIGINALS = {
    ("qwen3_5", "Qwen3_5GatedDeltaNet"): _qwen3_5,
    ("qwen3_next", "Qwen3NextGatedDeltaNet"): _qwen3_next,
    ("olmo_hybrid", "OlmoHybridGatedDeltaNet"): _olmo_hybrid,
    ("lfm2", "Lfm2ShortConv"): _lfm2,
}


def _delta_net(module: Any, norm: Any, qkv: Tensor, z: Tensor, a: Tensor, b: Tensor, max_beta: float = 1.0) -> Tensor:
    """From the projections to the input of the last one, as [T, 1, heads * width]."""
    heads, depth, width = module.num_v_heads, module.head_k_dim, module.head_v_dim
    inputs, state = current_run.get().keep(LayerSpec(states=(_inputs_kept(module.conv1d), (heads, depth, width))))
    mixed = _convolve(module.conv1d, qkv.flatten(1), inputs, module.activation)
    q, k, v = mixed.split([module.key_dim, module.key_dim, module.value_dim], 1)
    q, k, v = q.unflatten(1, (-1, depth)), k.unflatten(1, (-1, depth)), v.unflatten(1, (heads, width))
    gates = a.flatten(1), b.flatten(1), module.A_log, module.dt_bias
    out, _ = gated_delta_rule(q, k, v, *gates, state, *_sequences(), max_beta=max_beta)
    normed: Tensor = norm(out, z.reshape(out.shape))
    return normed.flatten(1).unsqueeze(1)


def _inputs_kept(conv: Any) -> tuple[int, int]:
    return conv.kernel_size[0] - 1, conv.in_channels


def _convolve(conv: Any, x: Tensor, inputs: Tensor, activation: str | None) -> Tensor:
    silu = activation in ("silu", "swish")
    y, _ = causal_conv(x, conv.weight[:, 0].T.contiguous(), inputs, *_sequences(), bias=conv.bias, silu=silu)
    return y if silu or activation is None else ACT2FN[activation](y)


def _sequences() -> tuple[Tensor, Tensor, Tensor]:
    step = current_run.get().step
    assert step.state_ids is not None
    return step.batch.query_start_loc, step.batch.seq_lens, step.state_ids
