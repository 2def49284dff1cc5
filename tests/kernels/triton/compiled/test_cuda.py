"""Every kernel compiles for sm_80, sm_90 and sm_100 at the sizes of real models, and uses its GPU well.

A row of WORKLOADS is all that a new kernel needs here.
"""

import re

import pytest
from cubins import GPUS, compiled, due_calls

from atb_py.tiling.base.struct import fingerprint
from atb_py.tiling.trig import TrigTiling

from extending import new_op_installed
from model_launches import BF16, FP32, WORKLOADS, calls, meta
from simulated import ON_ASCEND

pytestmark = pytest.mark.skipif(ON_ASCEND, reason="needs upstream Triton")

_LOAD_BYTES = {"b8": 1, "b16": 2, "b32": 4, "v2.b16": 4, "v2.b32": 8}  # b64 is left out, as it reads the tiling
_READ_LISTS = ("expert_tiles", "claim_rows", "rank_shortlist", "ranked_draw")  # of ids or candidates, and not rows


def reads_rows(call):
    """A scatter of single values has rows of one."""
    return call.function.__name__ not in _READ_LISTS and call.constants.get("COLUMNS") != 1


def loads_are_wide(ptx):
    """Most bytes come 128 bits at a time. The rest are indices, and values that a whole row shares.

    Only the tables of CUDA's own functions are read as `.nc`.
    """
    loads = re.findall(r"ld\.global\.(?!nc\.)(?:\S+\.)??((?:v\d\.)?b\d+)\s", ptx)
    wide = loads.count("v4.b32") + loads.count("v2.b64") + len(re.findall(r"cp\.async\.cg\.", ptx))
    return 16 * wide >= sum(_LOAD_BYTES.get(load, 0) for load in loads)


def faults(call, gpu):
    cubin = compiled(call, gpu)
    checks = {
        f"spills {cubin.spilled} bytes": cubin.spilled,
        f"takes {cubin.shared} bytes of shared memory": cubin.shared > GPUS[gpu].local_bytes,
        "has narrow loads": reads_rows(call) and not loads_are_wide(cubin.ptx),
    }
    return [f"{cubin.name} {fault}" for fault, found in checks.items() if found]


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("name", WORKLOADS)
def test_compiles_well(name, gpu):
    assert not [fault for call in due_calls(name, gpu) for fault in faults(call, gpu)]


def changed(name, **constants):
    call, *_ = calls(*WORKLOADS[name])
    return call._replace(constants=call.constants | constants)


def test_a_spill_is_caught():
    assert "spills" in faults(changed("colwise mul", ROWS=8, num_warps=1), 90)[0]


def test_narrow_loads_are_caught():
    assert faults(changed("cache write", ALIGN=1), 90) == ["reshape_and_cache has narrow loads"]


def test_decode_leaves_room_for_three_blocks_on_an_sm():
    cubin = compiled(changed("decode, 32/8 heads of 128"), 90)
    assert cubin.resident_warps(90) >= 3 * cubin.warps


@pytest.mark.parametrize(
    "name", ["rows of 4096", "norm rope concat of 128", "colwise mul", "rope matrix of 128", "trig", "transposes"]
)
def test_rows_are_stored_as_whole_vectors(name):
    for call in filter(reads_rows, calls(*WORKLOADS[name])):
        assert "st.global.v4" in compiled(call, 90).ptx, call.function.__name__


def test_a_quotient_and_a_root_are_rounded_as_ieee_asks():
    [call] = calls(lambda x, y: (x.sqrt() / y).int(), [meta(FP32, 100)] * 2)
    assert set(re.findall(r"\b(?:div|sqrt)\.(\w+)\.(?:ftz\.)?f32", compiled(call, 90).ptx)) == {"rn"}


def test_the_kernel_of_new_op_compiles(monkeypatch, tmp_path):
    with new_op_installed(monkeypatch, tmp_path, "my_gate"):
        [call] = calls(lambda x, y: x * y.sigmoid(), [meta(BF16, 300, 4096)] * 2)
        assert ".entry my_gate" in compiled(call, 90).ptx


def test_the_cache_on_disk_knows_the_layout_of_the_tiling():
    [call] = calls(*WORKLOADS["trig"])
    assert str(fingerprint(TrigTiling)) in call.function.cache_key
