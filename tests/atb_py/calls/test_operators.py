"""torch.ops.atb_py, and the unit calls under torch.compile and torch.export."""

import subprocess
import sys

import pytest
import torch

import atb_py as atb
from atb_py.graphs.tracing.table import ROWS

UNIT_CALLS = [operator for operator in ROWS if operator.namespace == "atb_py"]
ops = torch.ops.atb_py
r = torch.randn


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def joint():
    return (*(r(2, n, 3, 8) for n in (5, 5, 5, 4, 4, 4)), *(r(8) for _ in range(8)), r(9, 8), r(9, 8))


def paged():
    return r(2, 4, 8), r(3, 4, 2, 8), r(3, 4, 2, 8), ints([0, 1], [2, 0]), ints(6, 3)


def recurrent():
    return ints(0, 2, 3), ints(2, 5), ints(2, 0)


def unpadded():
    return torch.tensor([[7, 8, 0], [4, 0, 0]]), ints([1], [3]), torch.tensor([[3]]), ints([2], [1])


ARGUMENTS = {
    "pad": lambda: (r(5, 8), ints(2, 3)),
    "unpad": unpadded,
    "rope_matrix": lambda: (r(2, 3, 5, 8), r(8, 8), r(5, 8), r(5, 8)),
    "colwise_mul": lambda: (r(3, 4, dtype=torch.complex64), r(3, dtype=torch.complex64)),
    "trig": lambda: (r(3, 4), r(3, 4), r(3, 4)),
    "sin_cos_tan": lambda: (r(3, 4),),
    "norm_rope_concat": lambda: (*joint(), 4, 2, 1, 1),
    "norm_rope_concat_training": lambda: (*joint(), 2, 4, 2),
    "linear": lambda: (r(3, 4), r(5, 4), r(5)),
    "rms_norm": lambda: (r(3, 4), r(4)),
    "add_rms_norm": lambda: (r(3, 4), r(3, 4), None, 1e-3),
    "layer_norm": lambda: (r(3, 4), r(4), r(4)),
    "add_layer_norm": lambda: (r(3, 4), r(3, 4), r(4), None, 1e-3),
    "swiglu": lambda: (r(3, 4),),
    "softmax": lambda: (r(3, 4), [0]),
    "activation": lambda: (r(3, 4), "relu"),
    "elewise": lambda: (r(3, 4), r(4), "less"),
    "rope": lambda: (r(3, 4, 8), r(3, 2, 8), r(3, 8), r(3, 8)),
    "rope_q": lambda: (r(3, 4, 8), r(3, 8), r(3, 8), True),
    "reshape_and_cache": lambda: (r(2, 2, 8), r(2, 2, 8), r(3, 4, 2, 8), r(3, 4, 2, 8), ints(5, 0)),
    "attention": lambda: (r(2, 4, 3, 8), r(2, 2, 5, 8), r(2, 2, 5, 8), r(3, 5), 0.5, True),
    "self_attention": lambda: (r(5, 4, 8), r(5, 2, 8), r(5, 2, 8), ints(2, 3)),
    "paged_attention": paged,
    "causal_conv": lambda: (r(3, 4), r(2, 4), r(3, 1, 4), *recurrent()),
    "gated_delta_rule": lambda: (*r(3, 3, 2, 4), *r(2, 3, 2), *r(2, 2), r(3, 2, 4, 4), *recurrent()),
    "scored_attention": lambda: (*ARGUMENTS["attention"](), 2, 0, 5.0, r(4)),
    "scored_self_attention": lambda: (*ARGUMENTS["self_attention"](), None, False, 2, 1, 5.0, r(4)),
    "scored_paged_attention": lambda: (*paged(), None, None, True, 2, None, 5.0, r(4)),
    "latent_attention": lambda: (r(2, 4, 8), r(3, 4, 1, 8), *paged()[3:], 6, 0.3),
    "cache_keys": lambda: (r(2, 2, 8), r(3, 4, 2, 8), ints(5, 0)),
    "route": lambda: (r(3, 4), 2),
    "grouped_linear": lambda: (r(2, 8), r(3, 4, 8), ints([0, 2], [1, 0])),
    "route_with_scores": lambda: (r(3, 8), 2, True, "sigmoid", r(8), 4, 2, 2, 2.5),
    "grouped_linear_with_epilogue": lambda: (*ARGUMENTS["grouped_linear"](), None, True, r(3, 4), "gelu", 1.5, 1.0),
    "gather": lambda: (r(3, 4), ints(2, 0), 1),
    "split": lambda: (r(3, 4), [1, 3], 1),
    "concat": lambda: ([r(3, 4), r(2, 4)],),
    "transpose": lambda: (r(3, 4), [1, 0]),
    "slice": lambda: (r(3, 4), [1, 0], [2, -1]),
}


@pytest.fixture(autouse=True)
def _fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.mark.parametrize("name", [operator.__name__.partition(".")[0] for operator in UNIT_CALLS])
def test_opcheck(name):
    torch.library.opcheck(getattr(ops, name).default, ARGUMENTS[name]())


def test_trig_keeps_upstreams_schema():
    assert str(ops.trig.default._schema) == "atb_py::trig(Tensor x, Tensor(a!) out_sin, Tensor(b!) out_cos) -> Tensor"
    x, sin, cos = torch.rand(3, 7), r(3, 7), r(3, 7)
    tan = torch.compile(lambda *args: ops.trig(*args), backend="aot_eager", fullgraph=True)(x, sin, cos)
    torch.testing.assert_close((sin, cos, tan), (x.sin(), x.cos(), x.tan()))


class EveryCall(torch.nn.Module):
    def forward(self, x, w, tables, lengths, keys, values, slots, blocks, mat, vec, ids):
        heads, gamma = x.unflatten(1, (2, 4)), w[0]
        batch, (cos, sin) = heads[None], tables.unbind()
        weights, experts = atb.route(x, 2, normalize=False)
        stacked = w.expand(8, 8, 8)
        sequences = torch.cat([blocks[0], lengths.cumsum(0).int()]), lengths + 1, blocks[:, 0]
        return (
            atb.pad(x, lengths),
            atb.unpad(*ids),
            atb.rope_matrix(batch.transpose(1, 2), w[:4, :4], sin, cos),
            atb.colwise_mul(mat, vec),
            atb.trig(x),
            atb.trig(x, out=(None, torch.empty_like(x), None)),
            atb.norm_rope_concat(
                *[batch] * 6,
                rope_sin=sin,
                rope_cos=cos,
                norm_type="rms_norm",
                norm_added_type=1,
                rope_type=atb.RopeType.HALF,
                concat_order="AFTER_ENCODER",
                eps=0.1,
            ),
            atb.norm_rope_concat(*[batch] * 3, norm_type="layer_norm", is_training=True),
            atb.linear(x, w, gamma),
            atb.rms_norm(x, gamma, 0.1),
            atb.rms_norm(x, gamma, 0.1, residual=x * 2),
            atb.layer_norm(x, gamma, w[1], 0.1),
            atb.layer_norm(x, gamma, w[1], 0.1, residual=x * 2),
            atb.swiglu(x),
            atb.softmax(x, 0),
            atb.activation(x, atb.ActivationType.ACTIVATION_GELU),
            atb.elewise(x, None, "sin"),
            atb.elewise(x, gamma, "mul"),
            atb.rope(heads, heads * 2, cos, sin, interleave=True),
            atb.rope(heads, None, cos, sin),
            atb.attention(*[batch.transpose(1, 2)] * 3, scale=0.3, window=2),
            atb.self_attention(heads, heads, heads, lengths, causal=True),
            atb.paged_attention(heads[:2], *atb.reshape_and_cache(heads, -heads, keys, values, slots), blocks, lengths),
            atb.attention(*[batch.transpose(1, 2)] * 3, soft_cap=2.0),
            atb.self_attention(heads, heads, heads, lengths, window_after=1),
            atb.paged_attention(heads[:2], keys, values, blocks, lengths, sinks=gamma[:2]),
            atb.reshape_and_cache(heads * 2, None, keys, None, slots),
            atb.latent_attention(heads[:2], keys[:, :, :1], blocks, lengths, value_width=3, scale=0.5),
            atb.grouped_linear(x, stacked, experts, swiglu=True),
            atb.grouped_linear(x, stacked, experts, weights),
            atb.route(x, 2, scores="sigmoid", bias=gamma, groups=2, scale=2.5),
            atb.grouped_linear(x, stacked, experts, swiglu=True, bias=w, limit=1.5),
            atb.causal_conv(x, w[:2], w[:2, None].clone(), *sequences, silu=True)[0],
            atb.gated_delta_rule(*[heads] * 3, *[x[:, :2]] * 2, *w[:2, :2], w.view(2, 2, 4, 4).clone(), *sequences)[0],
            atb.gather(x, lengths, 1),
            atb.split(x, 2, 1),
            atb.split(x, [3, 5], 1),
            atb.concat([x, w]),
            atb.transpose(x, [1, 0]),
            atb.slice(x, [1, 2], [-1, 3]),
        )


def every_argument(tokens):
    torch.manual_seed(tokens)
    caches = r(2, 16, 2, 4), r(2, 16, 2, 4), torch.arange(tokens), ints([0], [1])
    return r(tokens, 8), r(8, 8), r(2, tokens, 4), ints(4, tokens - 4), *caches, *ARGUMENTS["colwise_mul"](), unpadded()


def assert_like_eager(function, tokens):
    ours, eager = every_argument(tokens), every_argument(tokens)
    torch.testing.assert_close((function(*ours), ours), (EveryCall()(*eager), eager), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("backend", ["aot_eager", "atb"])
def test_every_unit_call_compiles_once_for_all_lengths(backend):
    compiled = torch.compile(EveryCall(), backend=backend, fullgraph=True, dynamic=True)
    assert_like_eager(compiled, 7)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_like_eager(compiled, 11)


def test_every_unit_call_exports():
    shapes = torch.export.AdditionalInputs()
    for tokens in (7, 9):
        shapes.add(every_argument(tokens))
    program = torch.export.export(EveryCall(), every_argument(7), dynamic_shapes=shapes)
    assert {node.target for node in program.graph.nodes} >= set(UNIT_CALLS) - {ops.trig.default}
    assert_like_eager(program.module(), 11)


def test_a_call_on_constants_alone_exports():
    table = r(3, 4)

    class Module(torch.nn.Module):
        def forward(self, x):
            return x + atb.softmax(table)

    expected = Module()(x := r(3, 4))
    torch.testing.assert_close(torch.export.export(Module(), (x,)).module()(x), expected)


def test_as_the_first_call_of_a_process():
    script = """
import sys, torch, atb_py as atb
assert not {"torch._dynamo", "transformers", "diffusers"} & sys.modules.keys()
class Module(torch.nn.Module):
    def forward(self, x):
        return atb.trig(x)[0]
x = torch.rand(5)
torch.testing.assert_close(torch.compile(Module(), backend="atb", fullgraph=True)(x), x.sin())
torch.testing.assert_close(torch.export.export(Module(), (x,), strict=True).module()(x), x.sin())
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_gradient_fails_when_it_is_asked_for(compiled):
    def function(x):
        return ops.rms_norm(x) + x

    y = (torch.compile(function, backend="aot_eager") if compiled else function)(r(3, 4, requires_grad=True))
    with pytest.raises(atb.AtbError, match="no gradients"):
        y.sum().backward()


def test_bad_calls_are_refused():
    with pytest.raises(atb.AtbError, match="weight: expected"):
        ops.linear(r(3, 4), r(5, 3))
    with pytest.raises(atb.AtbError, match="weight: expected"):
        ops.linear(r(3, 4, device="meta"), r(5, 3, device="meta"))
    with pytest.raises(atb.AtbError, match="no gradients"):
        ops.trig(r(3, requires_grad=True), r(3), r(3))
