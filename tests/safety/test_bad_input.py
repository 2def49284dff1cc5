"""Spoils the tensors of a case. The result must be right, or an AtbError."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import atb_py as atb
from atb_py.check.compare import worst_error

from helpers import every_group, seeded, small_cases

_DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.int8, torch.int32, torch.int64, torch.bool, torch.cfloat]
_INDICES = [-(2**63), -(2**31), -2, -1, 0, 1, 2, 7, 100, 2**31 - 1, 2**32, 2**63 - 1]


def axis_of(draw, x):
    return draw(st.integers(0, x.dim() - 1))


def more_axes(draw, x, _others):
    return x.unsqueeze(draw(st.integers(0, x.dim())))


def fewer_axes(_draw, x, _others):
    return x[0] if x.dim() and len(x) else x.flatten()


def shorter(draw, x, _others):
    axis = axis_of(draw, x := torch.atleast_1d(x))
    return x.narrow(axis, 0, min(draw(st.sampled_from([0, 1, max(x.shape[axis] - 1, 0)])), x.shape[axis]))


def longer(draw, x, _others):
    axis = axis_of(draw, x := torch.atleast_1d(x))
    return torch.cat([x, x.narrow(axis, 0, min(x.shape[axis], 1))], axis)


def other_dtype(draw, x, _others):
    return (x.real if x.is_complex() else x).to(draw(st.sampled_from(_DTYPES)))


def other_device(_draw, x, _others):
    return x.to("meta")


def absent(_draw, _x, _others):
    return None


def expanded(draw, x, _others):
    return x.narrow(axis_of(draw, x), 0, 1).expand(x.shape) if x.numel() and x.dim() else x


def overlapping(draw, x, others):
    """Moves x, with its values, to where another tensor is."""
    hosts = [y for y in others if y.dtype == x.dtype and y.numel() >= x.numel() and y.is_contiguous()]
    return draw(st.sampled_from(hosts)).view(-1)[: x.numel()].view(x.shape).copy_(x.clone()) if hosts else x


def wild_index(draw, x, _others):
    x = x.clone(memory_format=torch.contiguous_format)
    x.view(-1)[draw(st.integers(0, x.numel() - 1))] = torch.tensor(draw(st.sampled_from(_INDICES))).to(x.dtype)
    return x


_FOR_ANY = [more_axes, fewer_axes, shorter, longer, other_dtype, other_device, absent, expanded, overlapping]


def spoilers(case, x):
    is_index = x.dtype in (torch.int32, torch.int64) and x.numel()
    # A graph's function is the test's own code, and its tolerance rests on its dtypes.
    is_graph = isinstance(getattr(case.function, "func", None), atb.Operation)
    return [wild_index] * (6 if is_index else 0) + ([shorter, longer, expanded] if is_graph else _FOR_ANY)


def spoil_one(draw, case):
    tensors = case.tensors
    i = draw(st.sampled_from([i for i, x in enumerate(tensors) if x is not None]), label=f"tensor of {case.name!r}")
    others = [x for x in tensors if x is not None and x is not tensors[i]]
    tensors[i] = draw(st.sampled_from(spoilers(case, tensors[i])))(draw, tensors[i], others)


def shrink_all(draw, case):
    """Every axis of one size shrinks, so that the shapes still agree, and reach a kernel."""
    sizes = sorted({size for x in case.tensors if x is not None for size in x.shape} or {0})
    old, new = draw(st.sampled_from(sizes), label=f"size of {case.name!r}"), draw(st.sampled_from([0, 1, 2]))
    case.tensors = [
        None if x is None else x[tuple(slice(new if size == old else None) for size in x.shape)] for x in case.tensors
    ]


@every_group
@pytest.mark.parametrize("spoil", [spoil_one, shrink_all])
def test_a_spoiled_case_is_right_or_refused(group, spoil):
    cases = small_cases(group, 200_000)

    @settings(seeded, max_examples=60)
    @given(st.data())
    def check(data):
        case = copy.copy(cases[data.draw(st.integers(0, len(cases) - 1), label="case")])
        case.tensors = copy.deepcopy(list(case.tensors))
        spoil(data.draw, case)
        try:
            case.function(*copy.deepcopy(case.tensors))
        except atb.AtbError:
            return
        assert worst_error(case) <= 1

    check()
