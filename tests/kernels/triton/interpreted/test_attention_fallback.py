"""The attention modes that the Triton kernel does not read run the reference. The case list checks their values."""

import pytest
import torch

import atb_py as atb

from helpers import ints, kernels, randn

Q, TABLE, ONE = randn(1, 2, 16), ints([[0]]), ints([1])
CACHES, INT8_CACHES = randn(2, 1, 4, 2, 16), torch.ones(2, 1, 4, 2, 16, dtype=torch.int8)


def prefix(mask):
    return atb.SelfAttentionParam(head_num=2, calc_type="prefix_encoder", mask_type=f"mask_type_{mask}")


@pytest.mark.parametrize(
    ("param", "inputs", "kernel"),
    [
        (prefix("norm_compress"), [*CACHES, TABLE, randn(128, 128), ONE, ONE], "attention"),
        (prefix("alibi_compress"), [*CACHES, TABLE, randn(256, 256), ONE, ONE, randn(2)], "torch: PagedAttention"),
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
            "torch: PagedAttention",
        ),
        (atb.RazorFusionAttentionParam(2, 2, razor_len=1, tile_q=1, tile_kv=1), [Q, Q], "torch: BandedAttention"),
        (atb.SelfAttentionParam(head_num=2, calc_type=3, clamp_type=1), [Q, Q, ONE], "torch: SelfAttention"),
    ],
    ids=["causal", "slopes", "spec", "int8", "latent", "band", "clamp"],
)
def test_a_mode_runs_where_it_is_understood(param, inputs, kernel):
    assert kernels(atb.Operation(param), Q, *inputs) == [kernel]
