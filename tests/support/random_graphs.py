"""Random graphs, each of which can be run by atb-py or by torch alone.

Every value is [tokens, WIDTH]. A step reads two earlier values and gives several, among them its intermediate ones,
so that later steps and the outputs get in the way of fusions. Steps are well conditioned, whatever their order.
"""

from dataclasses import dataclass
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from hypothesis import strategies as st

import atb_py as atb

from helpers import randn

HEADS, HEAD = 2, 10
WIDTH = HEADS * HEAD
EPS = 0.1

_accumulate = atb.Operation(atb.LinearParam(has_bias=False, en_accum=True))

OURS = SimpleNamespace(
    rms_norm=atb.rms_norm,
    layer_norm=atb.layer_norm,
    swiglu=atb.swiglu,
    rope=atb.rope,
    cache=atb.reshape_and_cache,
    accumulate=lambda *tensors: _accumulate.forward(tensors),
    flip=atb.custom_op(lambda x: x.flip(-1), infer=lambda x: x),
)


def _rope(q, k, cos, sin):
    signs = torch.tensor([-1, 1]).repeat_interleave(HEAD // 2)
    return [x * cos[:, None] + x.roll(HEAD // 2, -1) * signs * sin[:, None] for x in (q, k)]


def _cache(k, v, keys, values, slots):
    keys[0, slots], values[0, slots] = k.clone(), v.clone()


TORCH = SimpleNamespace(
    rms_norm=lambda x, gamma, eps: F.rms_norm(x, gamma.shape, gamma, eps),
    layer_norm=lambda x, gamma, beta, eps: F.layer_norm(x, gamma.shape, gamma, beta, eps),
    swiglu=lambda x: F.silu(x[:, :WIDTH]) * x[:, WIDTH:],
    rope=_rope,
    cache=_cache,
    accumulate=lambda x, weight, total: total.add_(x @ weight.T),
    flip=lambda x: x.flip(-1),
)


def _heads(x):
    return x.unflatten(-1, (HEADS, HEAD))


def _rotated(s, x, y):
    normed = [s.lib.rms_norm(_heads(z), s.row[:HEAD], EPS) for z in (x, y)]
    return *s.lib.rope(*normed, s.table, s.table * 0.5), normed[0]


def _cached(s, x, y):
    q, k, normed = _rotated(s, x, y)
    s.lib.cache(k, _heads(y), s.keys, s.values, s.slots)
    return normed.flatten(1), q.flatten(1)


def _heads_first(s, x, y):
    q, k, normed = _rotated(s, x[None], y[None])
    return normed[0].flatten(1), (q.transpose(1, 2) + k.transpose(1, 2))[0].transpose(0, 1).flatten(1)


def _accumulated(s, x, y):
    s.lib.accumulate(x, s.w[0], s.total)
    return [s.total * 0.5]


# `s` has the library, the constants w and row, and the arguments.
STEPS = {
    "add": lambda s, x, y: [x + y],
    "scale": lambda s, x, y: [t := y.tanh(), x * t - 0.5],
    "broadcast": lambda s, x, y: [x * s.row + y[:, :1].sigmoid()],
    "activate": lambda s, x, y: [g := F.gelu(x), F.relu(g - y)],
    "trig": lambda s, x, y: [t := x.tanh(), t.sin(), t.tan(), t.cos()],
    "project": lambda s, x, y: [F.linear(x, s.w[0])],
    "biased": lambda s, x, y: [p := x @ s.w[1], p + s.row],
    "residual": lambda s, x, y: [p := F.linear(x, s.w[2], s.row), y + p],
    "given weight": lambda s, x, y: [F.linear(x, s.weight)],
    "gated": lambda s, x, y: [g := F.linear(x.tanh(), s.w[1]), F.silu(g) * F.linear(x.tanh(), s.w[2], s.row)],
    "swiglu": lambda s, x, y: [s.lib.swiglu(F.linear(x.tanh(), s.w[:2].flatten(0, 1)))],
    "rms_norm": lambda s, x, y: [z := x + y, s.lib.rms_norm(z, s.row, EPS)],
    "layer_norm": lambda s, x, y: [s.lib.layer_norm(x, s.row, s.row, EPS)],
    "rope matrix": lambda s, x, y: [p := x @ s.weight, x * y.tanh() + p * s.row],
    "attend": lambda s, x, y: [(x.tanh() @ y.tanh().T / 4).softmax(-1) @ y],
    "roll": lambda s, x, y: [torch.cat([x[1:], y[:1]]), torch.cat([x[:, ::2], y[:, 1::2]], 1)],
    "views": lambda s, x, y: [x.T.reshape(-1, WIDTH), y[:1].expand(x.shape), _heads(x).transpose(1, 2).flatten(1)],
    "custom": lambda s, x, y: [s.lib.flip(x)],
    "read the cache": lambda s, x, y: [s.keys[0].flatten(1) - s.values[0].flatten(1)],
    "read the total": lambda s, x, y: [s.total + x],
    "write the cache": _cached,
    "heads first": _heads_first,
    "accumulate": _accumulated,
}


@dataclass
class Recipe:
    steps: list[tuple[str, int, int]]  # the numbers count back from the newest value
    outputs: list[int]

    def function(self, lib, dtype, compute_in=None):
        constants = {"w": randn(3, WIDTH, WIDTH, seed=1) / 5, "row": randn(WIDTH, seed=2)}
        constants = {name: tensor.to(dtype).to(compute_in or dtype) for name, tensor in constants.items()}

        def run(x, y, **arguments):
            state, values = SimpleNamespace(lib=lib, **constants, **arguments), [x, y]
            for name, *places in self.steps:
                values += STEPS[name](state, *(values[~(place % len(values))] for place in places))
            return [values[~(place % len(values))] for place in [0, *self.outputs]]

        return run


def arguments(tokens, dtype, compute_in=None):
    shapes = {
        **dict.fromkeys(["x", "y", "total"], (tokens, WIDTH)),
        **dict.fromkeys(["keys", "values"], (1, tokens, HEADS, HEAD)),
        "table": (tokens, HEAD),
        "weight": (WIDTH, WIDTH),
    }
    floats = {name: randn(*shape, seed=seed + 3) for seed, (name, shape) in enumerate(shapes.items())}
    floats["weight"] /= 5
    return {
        "slots": torch.arange(tokens).roll(1),
        **{k: v.to(dtype).to(compute_in or dtype) for k, v in floats.items()},
    }


_places = st.integers(0, 7)
recipes = st.builds(
    Recipe,
    st.lists(st.tuples(st.sampled_from(list(STEPS)), _places, _places), min_size=2, max_size=9),
    st.lists(st.integers(0, 20), max_size=4),
)
