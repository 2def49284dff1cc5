import pytest
import torch

import atb_py as atb
from atb_py.check.interpreter import in_float64

from helpers import assert_close, randn


@pytest.mark.parametrize(("window", "reached"), [(None, [4, 5, 6, 7, 8]), (2, [4, 5])])
def test_a_nan_reaches_only_the_queries_that_see_it(window, reached):
    def attend(q, k, v):
        return atb.attention(q, k, v, causal=True, window=window)

    q, k, v = randn(3, 1, 1, 9, 16)
    v[0, 0, 4] = torch.nan
    [(reference, _)] = in_float64(attend, q, k, v)
    for result in (attend(q, k, v), reference):
        assert result[0, 0].isnan().any(-1).nonzero().flatten().tolist() == reached


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_padding_that_a_boolean_mask_hides_is_never_read(dtype):
    q, (k, v) = randn(2, 2, 9, 16, dtype=dtype), randn(2, 2, 2, 400, 16, dtype=dtype)
    shown = torch.zeros(2, 1, 1, 400, dtype=torch.bool)
    shown[0, ..., :77], shown[1, ..., 141:] = True, True
    truth = torch.nn.functional.scaled_dot_product_attention(q.double(), k.double(), v.double(), shown)
    assert_close(atb.attention(q, *(x.masked_fill(~shown.mT, torch.nan) for x in (k, v)), shown), truth)
