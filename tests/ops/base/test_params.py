import pytest
import torch

import atb_py as atb

from helpers import randn, refused

every_param = pytest.mark.parametrize("kind", [getattr(atb, name) for name in atb.__all__ if name.endswith("Param")])


@every_param
def test_unknown_fields_are_refused(kind):
    with refused(f"{kind.__name__}: misspelt"):
        kind(misspelt=1)
    with refused(f"{kind.__name__}: misspelt"):
        kind().misspelt = 1
    with refused("positional"):
        kind(*range(40))


def test_fields_are_positional_in_upstreams_order():
    assert atb.LinearParam(True, False, False) == atb.LinearParam(transpose_a=True, transpose_b=False, has_bias=False)
    with refused("transpose_a: given both"):
        atb.LinearParam(True, transpose_a=True)


@pytest.mark.parametrize("value", [atb.NormType.RMS_NORM, 3, "rms_norm", "RMS_Norm"])
def test_an_enum_takes_its_member_value_or_name(value):
    assert atb.NormRopeConcatParam(norm_type=value).norm_type is atb.NormType.RMS_NORM


@pytest.mark.parametrize(("field", "value"), [("norm_type", 10), ("norm_type", "rms"), ("eps", "0.1"), ("eps", None)])
def test_a_bad_assignment_changes_nothing(field, value):
    param = atb.NormRopeConcatParam()
    with pytest.raises(TypeError, match=f"NormRopeConcatParam: {field}: .*got {value!r}"):
        setattr(param, field, value)
    assert param == atb.NormRopeConcatParam()


def test_nested_fields_are_checked_and_not_shared():
    param = atb.RmsNormParam()
    param.norm_param.epsilon = 0.5
    assert atb.RmsNormParam().norm_param.epsilon == 1e-5
    with refused("epsilon"):
        param.norm_param.epsilon = "small"


def test_an_operation_keeps_the_param_as_it_was():
    param, x = atb.TransposeParam([1, 0]), randn(2, 3)
    operation = atb.Operation(param)
    param.perm.reverse()
    assert torch.equal(operation.forward([x])[0], x.T)


def test_combinations_are_checked_by_operation():
    with refused("LinearParam: has_bias: expected False with en_accum"):
        atb.Operation(atb.LinearParam(en_accum=True))
    with refused("RmsNormParam: layer_type: RMS_NORM_UNDEFINED is not supported"):
        atb.Operation(atb.RmsNormParam())
    with refused("expected a Param, got dict"):
        atb.Operation({})
