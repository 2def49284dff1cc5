import pytest
import torch

import atb_py as atb

generator = torch.Generator().manual_seed(0)
x, gamma, gate_up, down, bias = (
    torch.randn(shape, generator=generator) for shape in ((9, 16), (16,), (48, 16), (16, 24), (16,))
)
lengths = torch.tensor([4, 0, 5])


def block(x, lengths, bias=None, keep=False):
    y = x + atb.linear(atb.swiglu(atb.linear(atb.rms_norm(x, gamma), gate_up)), down, bias)
    return (atb.pad(y, lengths), y) if keep else (atb.pad(y, lengths),)


@pytest.mark.parametrize(("options", "place"), [({}, 0), ({"bias": bias}, 3), ({"keep": True}, 3)])
def test_pad_goes_first_only_where_nobody_could_tell(options, place):
    graph = atb.graph(lambda x, lengths: block(x, lengths, **options))
    assert [launch.kernel for launch in graph.setup([x, lengths]).launches].index("pad") == place
    results = graph(x, lengths)
    assert all(map(torch.equal, results, block(x, lengths, **options)))
    assert not results[0][1].any()


@pytest.mark.parametrize(("activation", "place"), [(torch.tanh, 0), (torch.sigmoid, 1), (lambda y: y.abs().log(), 1)])
def test_an_empty_sequence_gets_zeros_whatever_an_activation_makes_of_them(activation, place):
    def function(x, lengths):
        return atb.pad(activation(atb.linear(x, gate_up)), lengths)

    graph = atb.graph(function)
    assert [launch.kernel for launch in graph.setup([x, lengths]).launches].index("pad") == place
    torch.testing.assert_close(graph(x, lengths), function(x, lengths))
