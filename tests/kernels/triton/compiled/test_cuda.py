"""Every kernel compiles to an sm_90 cubin, with the tiles that an H100 gets at the sizes of real models."""

import pytest
import triton
from triton.backends.compiler import GPUTarget

from atb_py.tiling.accelerator import H100

from extending import new_op_installed
from model_launches import BF16, WORKLOADS, calls, meta, pointer_types
from simulated import ON_ASCEND

pytestmark = pytest.mark.skipif(ON_ASCEND, reason="needs upstream Triton")


def compile_for_h100(call):
    names, pointers = call.function.arg_names, pointer_types(call)
    signature = {name: pointers.get(name, "constexpr") for name in names}
    constants = {name: value for name, value in call.constants.items() if name in names}
    options = {name: value for name, value in call.constants.items() if name not in names}
    aligned = {(names.index(name),): [["tt.divisibility", 16]] for name in pointers}
    source = triton.compiler.ASTSource(call.function, signature, constants, aligned)
    return triton.compile(source, target=GPUTarget("cuda", 90, 32), options=options)


@pytest.mark.parametrize("name", WORKLOADS)
def test_compiles(name):
    for call in calls(*WORKLOADS[name]):
        kernel = compile_for_h100(call)
        assert kernel.asm["cubin"].startswith(b"\x7fELF")
        assert kernel.metadata.shared <= H100.local_bytes


@pytest.mark.parametrize("name", ["rows of 4096", "norm rope concat of 128", "colwise mul", "rope matrix of 128"])
def test_rows_move_as_whole_vectors(name):
    for call in calls(*WORKLOADS[name]):
        if call.constants["ALIGN"] > 1:
            assert "st.global.v4" in compile_for_h100(call).asm["ptx"], call.function.__name__


def test_the_kernel_of_new_op_compiles(monkeypatch, tmp_path):
    with new_op_installed(monkeypatch, tmp_path, "my_gate"):
        [call] = calls(lambda x, y: x * y.sigmoid(), [meta(BF16, 300, 4096)] * 2)
        assert ".entry my_gate" in compile_for_h100(call).asm["ptx"]


def test_the_cache_on_disk_knows_the_layout_of_the_tiling():
    [call] = calls(*WORKLOADS["trig"])
    assert "offset=" in call.function.cache_key
