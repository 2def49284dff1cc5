"""The attention modes that the Triton kernel does not read run the reference. The case list checks their values."""

import pytest
import torch

import atb_py as atb

from helpers import assert_close, ints, kernels, randn

Q, TABLE, ONE = randn(1, 2, 16), ints([[0]]), ints([1])
CACHES, INT8_CACHES = randn(2, 1, 4, 2, 16), torch.ones(2, 1, 4, 2, 16, dtype=torch.int8)


def prefix(mask):
    return atb.SelfAttentionParam(head_num=2, calc_type="prefix_encoder", mask_type=f"mask_type_{mask}")


@pytest.mark.parametrize(
    ("param", "inputs", "kernel"),
    [
        (prefix("norm_compress"), [*CACHES, TABLE, randn(128, 128), ONE, ONE], "attention"),
        (prefix("alibi_compress"), [*CACHES, TABLE, randn(256, 256), ONE, ONE, randn(2)], "attention"),
        (
            atb.PagedAttentionParam(2, mask_type="mask_type_spec", calc_type="calc_type_spec"),
            [*CACHES, TABLE, ONE, randn(1, 4), ONE],
            "torch: PagedAttention",
        ),
        (
            atb.PagedAttentionParam(2, quant_type="type_dequant_fusion"),
            [*INT8_CACHES, TABLE, ONE, *randn(2, 32)],
            "torch: PagedAttention",
        ),
        (
            atb.MultiLatentAttentionParam(2, cache_mode="krope_ctkv"),
            [Q, *CACHES[:, :, :, :1], TABLE, ONE],
            "attention",
        ),
        (atb.RazorFusionAttentionParam(2, 2, razor_len=1, tile_q=1, tile_kv=1), [Q, Q], "torch: BandedAttention"),
        (atb.SelfAttentionParam(head_num=2, calc_type=3, clamp_type=1), [Q, Q, ONE], "attention"),
    ],
    ids=["causal", "slopes", "spec", "int8", "latent", "band", "clamp"],
)
def test_a_mode_runs_where_it_is_understood(param, inputs, kernel):
    assert kernels(atb.Operation(param), Q, *inputs) == [kernel]


@pytest.mark.parametrize("joined", [True, False])
def test_a_latent_of_16_bits_runs_in_the_kernel(joined):
    q, cache = randn(1, 16, 576, dtype=torch.bfloat16), randn(3, 16, 1, 576, dtype=torch.bfloat16)
    pages = ints([[2, 0, 1]]), ints([40])
    if joined:
        operation = atb.graph(lambda *tensors: atb.latent_attention(*tensors, value_width=512, scale=0.05))
        inputs = [q, cache, *pages]
    else:
        operation = atb.Operation(atb.MultiLatentAttentionParam(16, 0.05, cache_mode="krope_ctkv"))
        inputs = [*q.split(512, 2), *cache.split(512, 3), *pages]
    assert kernels(operation, *inputs) == ["attention"]
    keys = cache[[2, 0, 1]].view(48, 576)[:40].double()
    assert_close(operation.forward(inputs)[0], (q.double() @ keys.T * 0.05).softmax(2) @ keys[:, :512])
