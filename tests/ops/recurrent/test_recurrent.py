"""The causal convolution and the gated delta rule, against torch and transformers, and in any steps."""

from itertools import pairwise

import pytest
import torch
from torch.nn import functional as F
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

import atb_py as atb
from atb_py.check.case import FLOATS

from helpers import assert_close, bits, ints, randn, refused, threads

TOKENS = 150


class Conv:
    kept = (3, 1100)

    def __init__(self, dtype=torch.float32):
        self.inputs = [randn(TOKENS, 1100, dtype=dtype)]
        self.weight, self.bias = randn(4, 1100, dtype=dtype), randn(1100, dtype=dtype)

    def __call__(self, inputs, *layout):
        return atb.causal_conv(*inputs, self.weight, *layout, bias=self.bias, silu=True)[0]

    def truth(self):
        [x] = self.inputs
        y = F.conv1d(F.pad(x.T.double(), (3, 0)), self.weight.T[:, None].double(), self.bias.double(), groups=1100)
        return F.silu(y).T, x[-3:]


class Rule:
    kept = (4, 40, 100)

    def __init__(self, dtype=torch.float32):
        self.inputs = [randn(TOKENS, *shape, dtype=dtype) for shape in ((2, 40), (2, 40), (4, 100), (4,), (4,))]
        self.a_log, self.dt_bias = torch.tensor([-6.0, -2.0, 0.0, 3.0]), randn(4)

    def __call__(self, inputs, *layout):
        return atb.gated_delta_rule(*inputs, self.a_log, self.dt_bias, *layout)[0]

    def truth(self):
        """By transformers' chunked form, which shares no step with the recurrent one."""
        q, k, v, a, b = (x[None] for x in self.inputs)
        q, k, g = q.repeat_interleave(2, 2), k.repeat_interleave(2, 2), -self.a_log.exp() * F.softplus(a + self.dt_bias)
        out, state = torch_chunk_gated_delta_rule(
            q, k, v, g=g, beta=b.sigmoid(), output_final_state=True, use_qk_l2norm_in_kernel=True
        )
        return out[0], state[0]


both = pytest.mark.parametrize("kind", [Conv, Rule])


def unknown_state(op, rows=3):
    return torch.full((rows, *op.kept), torch.nan)


def step(op, state, first, end):
    return op([x[first:end] for x in op.inputs], state, ints([0, end - first]), ints([end]), ints([1]))


@both
def test_a_prompt_gives_the_truth_and_writes_only_its_row(kind):
    op = kind()
    state = unknown_state(op)
    assert_close([step(op, state, 0, TOKENS), state[1]], op.truth())
    assert state[[0, 2]].isnan().all()


@both
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_the_same_bits_in_any_steps_on_any_threads(kind, dtype):
    op = kind(dtype)
    whole = bits([step(op, state := unknown_state(op), 0, TOKENS), state])
    for count in (1, 13):
        with threads(count):
            state = unknown_state(op)
            pieces = [step(op, state, *cut) for cut in pairwise([0, 1, 2, 4, 37, 38, 149, TOKENS])]
            assert bits([torch.cat(pieces), state]) == whole


@both
def test_the_same_bits_in_a_mixed_batch_with_rows_far_apart(kind):
    op = kind()
    whole = step(op, unknown_state(op), 0, TOKENS)
    state = unknown_state(op, rows=9)[::3]
    step(op, state, 0, 90)
    tokens = [*range(40), 5, 6, 90]
    mixed = op([x[tokens] for x in op.inputs], state, ints([0, 40, 42, 43]), ints([40, 0, 91]), ints([2, -1, 1]))
    assert bits(mixed) == bits(torch.cat([whole[:40], torch.zeros_like(whole[:2]), whole[90:91]]))
    assert state[0].isnan().all()


@both
@pytest.mark.parametrize(
    ("starts", "lengths", "rows", "message"),
    [
        ([0, 2, 4], [2, 2], [0, 3], r"state_ids: expected a row in \[0, 3\), or -1 for padding, got 3 at index 1"),
        ([0, 2, 4], [2, 2], [0, -2], "state_ids: .* got -2 at index 1"),
        ([0, 2, 4], [2, 2], [1, 1], "state_ids: expected a row that no other sequence has, got 1 at index 1"),
        ([0, 2, 4], [2, 1], [0, 1], "seq_lens: expected a length that includes the 2 new tokens, got 1"),
        ([0, 2, 5], [2, 9], [0, 1], "query_start_loc: expected running totals of at most 4, got 5"),
        ([0, 3, 2], [3, 9], [0, 1], "query_start_loc: .* got 2 at index 2"),
        ([1, 2, 4], [2, 2], [0, 1], "query_start_loc: expected 0, got 1"),
    ],
)
def test_bad_indices_are_refused_before_anything_is_written(kind, starts, lengths, rows, message):
    op = kind()
    state = unknown_state(op)
    with refused(message):
        op([x[:4] for x in op.inputs], state, ints(starts), ints(lengths), ints(rows))
    assert state.isnan().all()


@both
def test_a_narrow_state_is_refused(kind):
    op = kind()
    with refused("state: expected float32"):
        step(op, unknown_state(op).bfloat16(), 0, 1)
