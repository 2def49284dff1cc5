import pytest
import torch

import atb_py as atb
from atb_py.check.interpreter import in_float64

from helpers import randn


@pytest.mark.parametrize(("window", "reached"), [(None, [4, 5, 6, 7, 8]), (2, [4, 5])])
def test_a_nan_reaches_only_the_queries_that_see_it(window, reached):
    def attend(q, k, v):
        return atb.attention(q, k, v, causal=True, window=window)

    q, k, v = randn(3, 1, 1, 9, 16)
    v[0, 0, 4] = torch.nan
    [(reference, _)] = in_float64(attend, q, k, v)
    for result in (attend(q, k, v), reference):
        assert result[0, 0].isnan().any(-1).nonzero().flatten().tolist() == reached
