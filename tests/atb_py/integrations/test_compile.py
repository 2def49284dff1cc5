"""torch.compile(backend="atb") against eager torch."""

import copy
import gc
import re
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from diffusers.models.transformers.transformer_flux import FluxAttention

from atb_py.graphs.planning import compiler
from atb_py.integrations.compile import region

r = torch.randn


@pytest.fixture(autouse=True)
def _fresh():
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.no_grad():
        yield


def compiled(model, dynamic=None, **options):
    return torch.compile(model, backend="atb", fullgraph=True, dynamic=dynamic, options={"explain": True, **options})


def launches(report):
    return re.findall(r"^ +\d+  (torch: \w+|\w+)", report, re.MULTILINE)


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=2**-14, atol=2**-14)


def llama():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=1, vocab_size=64, initializer_range=0.2, **sizes)
    return transformers.LlamaForCausalLM(config).eval()


def test_a_llama_block_is_one_region_and_a_new_length_is_a_plan(capsys):
    block = llama().model.layers[0]
    fast = compiled(block, dynamic=True)
    with mock.patch.object(compiler, "Program", wraps=compiler.Program) as programs:
        for length in (5, 9, 40):
            x, tables = r(1, length, 32), (r(1, length, 8), r(1, length, 8))
            with torch.compiler.set_stance("default" if length == 5 else "fail_on_recompile"):
                assert_close(fast(x, position_embeddings=tables), block(x, position_embeddings=tables))
    assert programs.call_count == 1
    report = capsys.readouterr().out
    assert "left to torch" not in report
    kernels = ["norm", "linear", "norm_rope_concat", "attention", "linear", "norm", "linear", "linear"]
    assert [kernel for kernel in launches(report) if kernel != "strided_copy"] == kernels


def test_a_whole_model(capsys):
    model, ids = llama(), torch.randint(64, (2, 7))
    given = {"input_ids": ids, "attention_mask": (torch.arange(7) >= torch.tensor([[0], [2]])).long()}
    assert_close(compiled(model)(**given).logits[:, 2:], model(**given).logits[:, 2:])
    report = capsys.readouterr().out
    assert "region 2" not in report
    assert "gate, up and activation into one projection" in report


def test_flux_reaches_norm_rope_concat(capsys):
    attention = FluxAttention(32, heads=2, dim_head=16, added_kv_proj_dim=32, out_dim=32).eval()
    inputs = r(2, 6, 32), r(2, 5, 32), None, (r(11, 16), r(11, 16))
    assert_close(compiled(attention, dynamic=True)(*inputs), attention(*inputs))
    assert launches(capsys.readouterr().out)[:4] == ["linear", "linear", "norm_rope_concat", "attention"]


def test_the_rest_is_left_to_torch(capsys):
    def function(x, w):
        y = F.silu(F.linear(x, w)).cumprod(0)
        top, _ = y.kthvalue(1, keepdim=True)
        return torch.add(y, top, alpha=2).exp() * y.shape[0], y.shape[0] + 1, x.double() * 2

    x, w = r(3, 4), r(5, 4)
    assert_close(compiled(function, dynamic=True)(x, w), function(x, w))
    report = capsys.readouterr().out
    assert "taken, as region 1: linear, silu" in report
    assert re.findall(r"left to torch: (\w+)", report)[:2] == ["cumprod", "kthvalue"]


def writes_through_views(x):
    y = (x * 2).exp()
    row, same = y[0], y.float()
    z = row + 1
    row.add_(x[1])
    x[1].mul_(2)
    same += 1
    return y * 1, z, x + 0, y.t(), x.t()[1:]


def keeps_layouts(x):
    y = x.t() * 2
    return y, torch.cumsum(y, 0), y.t().view(-1), y.contiguous()


def repeats_a_result(x):
    a, b = x + 1, x + 1
    a.mul_(3)
    return a, b


def reshapes_in_place(x):
    y = x + 1
    z = y * 2
    y.t_()
    return y + 1, z


def under_autocast(x):
    with torch.autocast("cpu", torch.bfloat16):
        return F.linear(x, x) * 2


@pytest.mark.parametrize(
    "function", [writes_through_views, keeps_layouts, repeats_a_result, reshapes_in_place, under_autocast]
)
def test_eager_semantics_hold(function):
    x = r(3, 4) / 2
    ours, theirs = x.clone(), x.clone()
    results = compiled(function)(ours), function(theirs)
    torch.testing.assert_close((results[0], ours), (results[1], theirs), check_stride=True)


def test_weights_are_followed_and_freed():
    first = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.GELU(), torch.nn.Linear(8, 4))
    second, x = copy.deepcopy(first), r(3, 4)
    run = compiled(lambda model, x: model(x))
    gc.collect()
    before = len(region._weights)
    assert_close(run(first, x), first(x))
    second[0].weight.neg_()
    assert_close(run(second, x), second(x))
    first[2].bias.add_(1)
    assert_close(run(first, x), first(x))
    second[2].weight = torch.nn.Parameter(r(4, 8))
    assert_close(run(second, x), second(x))
    assert len(region._weights) == before + 2
    del second
    gc.collect()
    assert len(region._weights) == before + 1


def test_unpacked_weights_are_read_on_every_call():
    model, x = torch.nn.Sequential(torch.nn.Linear(4, 8)), r(3, 4)
    run = compiled(model, pack_weights=False)
    run(x)
    model[0].weight.data.neg_()
    assert_close(run(x), model(x))


def test_gradients_are_left_to_torch():
    model, x = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.SiLU()), r(3, 4)
    with torch.enable_grad():
        with pytest.warns(UserWarning, match="no_grad"):
            y = compiled(model)(x)
        assert_close(*(torch.autograd.grad(result.sum(), model[0].weight) for result in (y, model(x))))


def test_an_unknown_option_is_refused():
    with pytest.raises(RuntimeError, match="expected explain or pack_weights"):
        compiled(lambda x: x + 1, fuse=False)(r(3))


def test_weights_that_are_read_in_place_cannot_be_quantized():
    with pytest.raises(RuntimeError, match="pack_weights: expected True to quantize"):
        compiled(torch.nn.Linear(4, 8), pack_weights=False, quantize="int8")(r(3, 4))
