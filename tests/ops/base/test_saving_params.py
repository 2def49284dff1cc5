"""Params act as pydantic models: each has a schema, and survives JSON, pickle and copies."""

import copy
import json
import pickle
from enum import Enum

import pytest
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

import atb_py as atb
from atb_py.ops.base.param import Fields

from helpers import refused, seeded

PARAMS = [getattr(atb, name) for name in atb.__all__ if name.endswith("Param")]
every_param = pytest.mark.parametrize("kind", PARAMS)

INTEGERS = st.integers(-(2**63), 2**63 - 1)
FLOATS = st.floats() | st.sampled_from([float("inf"), float("-inf"), float("nan")])
PLAIN = {
    bool: st.booleans(),
    int: INTEGERS,
    int | None: INTEGERS | st.none(),
    float: FLOATS,
    str: st.text(),
    list[int]: st.lists(INTEGERS, max_size=3),
    list[float]: st.lists(FLOATS, max_size=3),
}


def values(kind):
    if kind in PLAIN:
        return PLAIN[kind]
    if issubclass(kind, Enum):
        return st.sampled_from(kind)
    kind()  # resolves the annotations that name classes declared later
    fields = {name: values(field.annotation) for name, field in kind.model_fields.items() if name != "hccl_comm"}
    return st.fixed_dictionaries(fields).map(lambda given: kind(**given))


def exactly(value):
    """Unlike ==, this holds NaN equal to itself, and tells an enum from its number."""
    return type(value), {name: exactly(inner) for name, inner in value} if isinstance(value, Fields) else repr(value)


@every_param
@settings(seeded, max_examples=12)
@given(data=st.data())
def test_any_param_survives_json_pickle_and_copy(kind, data):
    param = data.draw(values(kind))
    copies = [
        kind.model_validate_json(param.model_dump_json()),
        kind.model_validate(json.loads(param.model_dump_json())),
        kind.model_validate(param.model_dump()),
        pickle.loads(pickle.dumps(param)),
        pickle.loads(pickle.dumps(param, protocol=2)),  # torch.save's
        copy.copy(param),
        copy.deepcopy(param),
    ]
    assert list(map(exactly, copies)) == [exactly(param)] * len(copies)


def test_a_deep_copy_has_structs_of_its_own():
    param = atb.RmsNormParam()
    copy.deepcopy(param).norm_param.epsilon = 0.5
    assert param == atb.RmsNormParam()


def check_schema(defaults, schema, structs, mode):
    assert list(schema["properties"]) == [name for name, _ in defaults]
    for name, value in defaults:
        described = schema["properties"][name]
        if isinstance(value, Fields):
            check_schema(value, structs[described["$ref"].rpartition("/")[2]], structs, mode)
        elif isinstance(value, Enum):
            named = {choice["title"]: choice["const"] for choice in described["anyOf"] if "const" in choice}
            assert named == {member.name: member.value for member in type(value)}
            assert (value.name in described["anyOf"][-1].get("enum", ())) == (mode == "validation")
            assert described["default"] == value


@every_param
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("mode", ["validation", "serialization"])
def test_the_schema_has_every_field_and_every_member(kind, mode):
    schema = json.loads(json.dumps(kind.model_json_schema(mode=mode), allow_nan=False))
    check_schema(kind(), schema, schema.get("$defs"), mode)


@pytest.mark.parametrize("kind", [kind for kind in PARAMS if "hccl_comm" in kind.model_fields])
def test_a_process_group_says_why_it_cannot_be_saved(kind):
    param = kind(hccl_comm=dist.ProcessGroup(dist.HashStore(), 0, 1))
    why = "hccl_comm: .*a process group is a live connection"
    for duplicate in (pickle.dumps, copy.deepcopy):
        with refused(f"{kind.__name__}: {why}"):
            duplicate(param)
    described = param.model_dump_json()
    with pytest.raises(ValueError, match=why):
        kind.model_validate_json(described)
    assert copy.copy(param).hccl_comm is param.hccl_comm
