"""Each row of the table against torch, on torch's own OpInfo samples."""

import os

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import atb_py as atb
from atb_py.graphs.tracing import schemas
from atb_py.graphs.tracing.table import ROWS

# ATB_ALL_SAMPLES=1 runs them all, which takes minutes.
MOST = None if os.environ.get("ATB_ALL_SAMPLES") else 3
DTYPES = (torch.float32, torch.int64, torch.bfloat16, torch.bool)
WIDE = (torch.float64, torch.complex64)  # which a row must leave to torch, and not narrow
# In 16 bits, torch's own sums round at each step.
TOLERANCES = {torch.bfloat16: 2**-4, torch.float64: 2**-40}

# Rows that torch's samples reach under another name.
SAMPLED_AS = {
    "_softmax": "softmax",
    "_to_copy": "to",
    "_unsafe_view": "view",
    "alias": "__getitem__",
    "convolution": "nn.functional.conv1d nn.functional.conv2d",
    "index": "__getitem__",
    "linalg_vector_norm": "linalg.vector_norm",
    "zero": "zero_",
}
# They have no samples, none with defined values, or none that the row serves.
OTHERS = {
    "_assert_tensor_metadata": lambda x: (torch.ops.aten._assert_tensor_metadata(x, dtype=torch.float32), x + 1)[1],
    "copy": lambda x: (x * 2).copy_(x[0]),
    "detach": lambda x: x.detach(),
    "empty": lambda x: torch.empty(x.shape).copy_(x),
    "empty_like": lambda x: torch.empty_like(x).fill_(2),
    "index_put": lambda x: (x.index_put((x > 0,), torch.tensor(2.0)), x.index_put((x[:, 0] > 0,), x[0, 0])),
    "lift_fresh": torch.ops.aten.lift_fresh,
    "lift_fresh_copy": torch.ops.aten.lift_fresh_copy,
    "new_empty": lambda x: x.new_empty(3).zero_(),
    "sym_numel": lambda x: x * torch.ops.aten.sym_numel(x),
    "sym_size": lambda x: x * torch.ops.aten.sym_size(x, 0),
    # With plain sizes these run at once, so the sizes have to come from a tensor.
    "arange": lambda x: (torch.arange(x.shape[0]), torch.arange(9, x.shape[0], -2, dtype=torch.float32)),
    "full": lambda x: torch.full(x.shape, 2),
    "ones": lambda x: torch.ones(x.shape, dtype=torch.int32),
    "scalar_tensor": lambda x: torch.scalar_tensor(x.shape[0]),
    "zeros": lambda x: torch.zeros(x.shape),
}
NAMES = sorted({schemas.name_of(operator) for operator in ROWS if operator.namespace == "aten"})


def infos_of(name):
    # Not at collection, as it takes seconds, and changes the default settings of hypothesis.
    from torch.testing._internal.common_methods_invocations import op_db

    wanted = SAMPLED_AS.get(name, f"{name} nn.functional.{name}").split()
    return [info for info in op_db if info.name in wanted]


def spread(samples):
    """Torch's first samples are its simplest."""
    return samples[:: -max(len(samples) // (MOST or len(samples) or 1), 1)][:MOST]


def calls_of(info):
    supported = info.supported_dtypes("cpu")
    dtypes = [dtype for dtype in DTYPES if dtype in supported]
    # In few bits, values tie, and torch's choice among them is its own.
    for dtype in [*dtypes[: 1 if info.name == "topk" else MOST and 2], *filter(supported.__contains__, WIDE)]:
        for sample in spread(list(info.sample_inputs("cpu", dtype)))[: MOST and 1 if dtype in WIDE else None]:
            yield (sample.input, *sample.args), sample.kwargs


def copied(arguments):
    return tree_map_only(torch.Tensor, torch.clone, arguments)


def check(function, args, kwargs):
    """Whether the graph gave a result. It may refuse only what torch does, or what depends on values."""
    (our_args, our_kwargs), (their_args, their_kwargs) = copied((args, kwargs)), copied((args, kwargs))
    try:
        theirs = function(*their_args, **their_kwargs)
    except RuntimeError:
        return False
    try:
        ours = atb.graph(lambda *args, **kwargs: function(*args, **kwargs))(*our_args, **our_kwargs)
    except atb.AtbError as error:
        if not any(reason in str(error) for reason in ("values cannot steer", "add .clone()")):
            raise
        return False
    for result, truth in zip(tree_leaves(ours), tree_leaves(theirs), strict=True):
        tolerance = TOLERANCES.get(getattr(truth, "dtype", None), 2**-13)
        torch.testing.assert_close(result, truth, rtol=tolerance, atol=tolerance, equal_nan=True)
    return True


@pytest.mark.parametrize("name", [name for name in NAMES if name not in OTHERS])
def test_a_row_on_torchs_samples(name):
    torch.manual_seed(0)
    served = [check(info.op, *call) for info in infos_of(name) for call in calls_of(info)]
    assert any(served)


@pytest.mark.parametrize("name", OTHERS)
def test_a_row_without_samples(name):
    graph = atb.graph(lambda x: OTHERS[name](x), strict=True)
    for rows in (2, 3, 5):
        x = torch.randn(rows, 4)
        torch.testing.assert_close(graph(x), OTHERS[name](x))


@pytest.mark.parametrize("dtype", [torch.float64, torch.int64])
def test_a_depthwise_convolution_keeps_every_digit(dtype):
    x, weight = (torch.randn(2, 3, 1, 4, dtype=torch.float64) * 1e6).to(dtype)

    def convolve(x, weight):
        return torch.conv1d(x.transpose(0, 1), weight[..., :2], groups=3)

    assert atb.graph(convolve)(x, weight).equal(convolve(x, weight))


def test_a_complex_number_may_be_infinite_in_its_imaginary_part():
    assert atb.graph(lambda z: z.isinf())(torch.tensor([complex(0, torch.inf), 1j])).tolist() == [True, False]
