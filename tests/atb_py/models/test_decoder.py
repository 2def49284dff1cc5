"""Decoder over the caller's KV memory, and the promise that a sequence's bits depend on nothing else."""

from itertools import accumulate

import pytest
import torch

import atb_py as atb
from atb_py.kernels.devices import backend_for

BLOCK, BLOCKS, WIDTH = 16, 128, 40
SEQUENCES = [torch.randint(260, (n,), generator=torch.Generator().manual_seed(n)) for n in (601, 5, 77)]
TABLE = torch.randperm(BLOCKS, generator=torch.Generator().manual_seed(0))[: 3 * WIDTH].view(3, WIDTH)

# The order of the axes in memory: Layer, K or V, Block, Token, Head.
LAYOUTS = ["LKBTH", "LBKHT", "BLHTK"]


def memory(spec, layout="LKBTH"):
    """One allocation for all layers, in which unused slots hold NaN."""
    sizes = {"L": spec.layers, "K": 2, "B": BLOCKS, "T": BLOCK, "H": spec.kv_heads}
    unused = -1 if spec.dtype == torch.int8 else torch.nan  # four such bytes are a NaN too
    whole = torch.full([*map(sizes.get, layout), spec.head_dim + 3], unused, dtype=spec.dtype)
    return [tuple(layer) for layer in whole[..., 1:-2].permute(*map(layout.index, "LKBTH"), 5)]


def batch(*parts):
    """Each part is a sequence's number, and the start and end of its new tokens."""
    positions = [torch.arange(start, end) for _, start, end in parts]
    numbers = [i for i, _, _ in parts]
    return atb.Batch(
        token_ids=torch.cat([SEQUENCES[i][p] for i, p in zip(numbers, positions, strict=True)]),
        positions=torch.cat(positions),
        query_start_loc=torch.tensor([0, *accumulate(map(len, positions))]),
        seq_lens=torch.tensor([end for _, _, end in parts]),
        block_table=TABLE[numbers],
        slots=torch.cat([TABLE[i, p // BLOCK] * BLOCK + p % BLOCK for i, p in zip(numbers, positions, strict=True)]),
    )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_mixed_steps_over_strided_memory(tiny, layout):
    model = tiny[1]
    decoder = atb.Decoder(model.config.to_dict(), model.state_dict())
    kv = memory(decoder.kv_spec, layout)
    decoder.step(batch((0, 0, 50), (1, 0, 4)), kv)
    logits = decoder.step(batch((1, 4, 5), (2, 0, 77), (0, 50, 90)), kv)

    expected = [model(SEQUENCES[i][None, :end], use_cache=True) for i, end in [(1, 5), (2, 77), (0, 90)]]
    torch.testing.assert_close(logits, torch.stack([x.logits[0, -1] for x in expected]), rtol=0, atol=3e-4)
    layer = expected[1].past_key_values.layers[1]
    for ours, theirs in zip(kv[1], (layer.keys, layer.values), strict=True):
        torch.testing.assert_close(ours[TABLE[2]].flatten(0, 1)[:77], theirs[0].transpose(0, 1), rtol=0, atol=3e-4)
    spec = decoder.kv_spec
    assert kv[0][0]._base.isfinite().sum() * spec.dtype.itemsize == (5 + 77 + 90) * spec.bytes_per_token


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("family", "config", "options"),
    [
        ("llama", {}, {}),
        ("qwen3", {"head_dim": 40}, {"dtype": "bfloat16"}),
        ("mistral", {"sliding_window": 150}, {"dtype": "float16", "activation_dtype": "float16"}),
        ("qwen2", {"intermediate_size": 1700}, {"dtype": "bfloat16", "quantize": "int8"}),
        ("llama", {"intermediate_size": 1100}, {"dtype": "bfloat16", "precision": "fast"}),
        ("qwen3", {"head_dim": 64}, {"dtype": "bfloat16", "quantize": "int8", "precision": "fast"}),
        ("mistral", {"sliding_window": 150}, {"kv_cache_dtype": "int8"}),
        ("qwen3", {"head_dim": 64}, {"dtype": "bfloat16", "precision": "fast", "kv_cache_dtype": torch.int8}),
    ],
)
def test_a_sequence_has_the_same_bits_however_it_is_run(save_model, set_threads, family, config, options):
    decoder = atb.Decoder.load(save_model(family, **config)[0], **options)

    def last_logits(*steps):
        kv = memory(decoder.kv_spec)
        return [decoder.step(batch(*parts), kv) for parts in steps][-1][-1]

    alone = last_logits([(0, 0, 601)])
    assert alone.isfinite().all()
    for threads in (1, 2, 5):
        set_threads(threads)
        assert torch.equal(alone, last_logits([(1, 0, 5), (2, 0, 77), (0, 0, 601)]))
        assert torch.equal(alone, last_logits([(0, 0, 3)], [(0, 3, 131), (2, 0, 76)], [(2, 76, 77), (0, 131, 601)]))
        assert torch.equal(alone, last_logits([(0, 0, 597)], *([(0, p, p + 1)] for p in range(597, 601))))
    assert torch.equal(alone, decoder.head(decoder.body(batch((0, 0, 601)), memory(decoder.kv_spec)))[-1])


def test_an_int8_cache_is_refused_where_it_has_no_kernels(tiny, monkeypatch):
    with pytest.raises(atb.AtbError, match="kv_cache_dtype: expected 'int8' or None, got 'fp8'"):
        atb.Decoder.load(tiny[0], kv_cache_dtype="fp8")
    monkeypatch.setattr("atb_py.models.decoder.find_device", torch.device)
    monkeypatch.setattr("atb_py.models.decoder.backend_for", lambda _: backend_for(torch.device("cpu")))
    with pytest.raises(atb.AtbError, match="kv_cache_dtype: expected None on cuda"):
        atb.Decoder.load(tiny[0], device="cuda", kv_cache_dtype="int8")


@pytest.mark.parametrize(
    ("field", "value"), [("token_ids", 260), ("slots", BLOCK * BLOCKS), ("block_table", BLOCKS), ("seq_lens", 9999)]
)
def test_a_bad_index_is_refused_before_anything_is_written(tiny, field, value):
    decoder = atb.Decoder.load(tiny[0])
    kv, step = memory(decoder.kv_spec), batch((1, 0, 5))
    getattr(step, field).view(-1)[0] = value
    with pytest.raises(atb.AtbError, match=f"got {value}"):
        decoder.step(step, kv)
    assert kv[0][0]._base.isnan().all()


@pytest.mark.parametrize("layers", [1, 3])
def test_memory_for_another_number_of_layers_is_refused(tiny, layers):
    decoder = atb.Decoder.load(tiny[0])
    with pytest.raises(atb.AtbError, match=f"kv: expected K and V for each of 2 layers, got {layers}"):
        decoder.step(batch((1, 0, 5)), memory(decoder.kv_spec._replace(layers=layers)))
