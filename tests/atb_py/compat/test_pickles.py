"""Pickles of version 0.1.0 load, and new ones name no private module."""

import pickle
import pickletools
import sys
from enum import Enum
from importlib.machinery import PathFinder
from operator import attrgetter
from pathlib import Path

import atb_py as atb
from atb_py.compat.pickles import FORMER_MODULES


def samples(names):
    """Run under 0.1.0 with its `__all__`, `pickle.dumps(samples(names), 4)` made the file beside this one."""
    found = {"spec": atb.TensorSpec([2, 3], "bfloat16", [1, 2])}
    for name in names:
        value = attrgetter(name)(atb)
        if isinstance(value, type) and issubclass(value, Enum):
            found[name] = list(value)[-1]
        elif name.endswith("Param"):
            found[name] = value()
    found["RmsNormParam"].norm_param.epsilon = 0.25
    found["SelfAttentionParam"].quant_type = "type_dequant_fusion"
    return found | {"call": atb.rms_norm, "batch": atb.Batch}


def test_what_the_first_release_pickled_loads():
    old = pickle.loads(Path(__file__).with_name("version_0_1_0.pickle").read_bytes())
    new = samples(name for name in old if name[0].isupper())
    assert len(old) > 50
    assert old == new
    assert repr(old) == repr(new)


def test_new_pickles_name_only_public_modules():
    data = {name: value for name, value in samples(atb.__all__).items() if name not in ("call", "batch", "spec")}
    texts = {text for _, text, _ in pickletools.genops(pickle.dumps(data)) if isinstance(text, str)}
    assert {text for text in texts if text.startswith("atb_py")} == {"atb_py"}


def test_a_former_module_hides_no_present_one():
    for name in FORMER_MODULES:
        parent = sys.modules.get(name.rpartition(".")[0])
        assert sys.modules[name].__spec__ or not (parent and PathFinder.find_spec(name, list(parent.__path__))), name
