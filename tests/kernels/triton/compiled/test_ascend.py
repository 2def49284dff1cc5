"""Huawei's compiler lowers every kernel for a 910B, with the tiles that it gets at the sizes of real models.

The last step, to an ELF file, needs CANN. The one before it plans the unified buffer, and fails on an overflow.
"""

import importlib.util
import math
import re
import signal
import subprocess
import warnings
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
import triton
import triton.language as tl

from extending import new_op_installed
from model_launches import BF16, WORKLOADS, calls, meta, pointer_types
from simulated import ON_ASCEND

pytestmark = pytest.mark.skipif(not ON_ASCEND, reason="needs triton-ascend")

SOC = "Ascend910B4"
LENGTHS = 128  # of sequences, which Pad sums and attention searches at a time
ENABLED = ("auto-multi-buffer", "auto-bind-sub-block", "hfusion-compile", "hivm-compile", "triton-kernel-compile")


def to_linalg(function, pointers, constants, tries=3):
    """The first stages of `triton.compile`, which itself stops for want of CANN."""
    from triton._C.libtriton import ir
    from triton.backends.ascend import compiler

    backend = compiler.AscendBackend(triton.backends.compiler.GPUTarget("npu", SOC, 0))
    options, context = backend.parse_options({}), ir.context()
    ir.load_dialects(context)
    constants = {name: value for name, value in constants.items() if name in function.arg_names}
    source = triton.compiler.ASTSource(function, pointers, constants)
    module = source.make_ir(options, backend.get_codegen_implementation(), backend.get_module_map(), context)
    metadata = dict(vars(options))
    try:
        text = compiler.ttir_to_linalg(compiler.make_ttir(module, metadata, options), metadata, options, named_ops=True)
    except subprocess.CalledProcessError as error:
        if error.returncode == -signal.SIGSEGV and tries > 1:  # it now and then crashes on what it otherwise lowers
            warnings.warn(f"Huawei's adapter crashed on {function.__name__}, and is tried again", stacklevel=1)
            return to_linalg(function, pointers, constants, tries - 1)
        pytest.fail(f"{function.__name__}: status {error.returncode}: {error.stderr.decode()[:1500]}", pytrace=False)
    return compiler._parse_linalg_metadata(text, metadata)[0]


def errors_of_planning(linalg, folder):
    program = Path(importlib.util.find_spec("ascendnpuir").origin).with_name("bin") / "bishengir-compile"
    planned = folder / "module.hivm.opt.mlir"
    planned.unlink(missing_ok=True)
    (folder / "kernel.mlir").write_text(linalg)
    command = [program, "kernel.mlir", f"--target={SOC}", f"--save-temps={folder}", "-o", "kernel"]
    run = subprocess.run(
        [*command, *(f"--enable-{name}=true" for name in ENABLED)], cwd=folder, capture_output=True, text=True
    )
    reached_the_last_step = planned.exists() and "External hivmc run fails" in run.stderr
    errors = [line[:300] for line in run.stderr.splitlines() if "hivmc" not in line]
    return "" if reached_the_last_step else "\n".join([f"exit status {run.returncode}", *errors[:5]])


def unsafe_masks(linalg):
    """Accesses of a whole tile. A mask that the compiler understands becomes a subview of the tensor instead."""
    loads, stores = r"memref\.copy %reinterpret_cast", r"in writable %reinterpret_cast\w* : \(tensor<(?!(?:1x)+\D)"
    return re.findall(f".*(?:{loads}|{stores}|ExtractedLoadOrStore).*", linalg)


def scalar_loops(linalg):
    """The lengths of the vectors that a core goes through one value at a time: in a cumsum, or to compute in int64."""
    steps = (
        r"(?:arith\.(?!constant)|linalg\.(?:reduce|generic)).*tensor<([\dx]+)xi64>|@triton_cumsum\w*\(tensor<([\dx]+)x"
    )
    return [math.prod(map(int, "".join(shape).split("x"))) for shape in re.findall(steps, linalg)]


@pytest.mark.parametrize("name", WORKLOADS)
def test_lowers(name, tmp_path):
    for call in calls(*WORKLOADS[name]):
        linalg = to_linalg(call.function, pointer_types(call), call.constants)
        assert not unsafe_masks(linalg), call.function.__name__
        assert max(scalar_loops(linalg), default=0) <= LENGTHS, call.function.__name__
        errors = errors_of_planning(linalg, tmp_path)
        assert not errors, f"{call.function.__name__}: {errors}"


def test_the_kernel_of_new_op_lowers(monkeypatch, tmp_path):
    with new_op_installed(monkeypatch, tmp_path, "my_gate"):
        [call] = calls(lambda x, y: x * y.sigmoid(), [meta(BF16, 300, 4096)] * 2)
        linalg = to_linalg(call.function, pointer_types(call), call.constants)
    assert "@my_gate" in linalg
    assert not unsafe_masks(linalg)
    assert not errors_of_planning(linalg, tmp_path)


def test_a_tile_that_overflows_is_caught(tmp_path):
    [call] = calls(*WORKLOADS["trig"])
    linalg = to_linalg(call.function, pointer_types(call), {**call.constants, "COLUMNS": 65536})
    assert "ub overflow" in errors_of_planning(linalg, tmp_path).lower()


def test_scalar_loops_are_seen():
    [wide] = calls(lambda x: x * x, [meta(torch.int64, 4096)])
    ragged = calls(*WORKLOADS["ragged attention"])[0]
    found = [scalar_loops(to_linalg(call.function, pointer_types(call), call.constants)) for call in (wide, ragged)]
    assert max(found[0]) > LENGTHS
    assert set(found[1]) == {LENGTHS}


@triton.jit
def _copy_by_unsafe_mask(x, out, t, LOAD: tl.constexpr):
    places, n = tl.arange(0, 64), tl.load(t).to(tl.int32)
    safe, unsafe = places < n, places != n
    tl.store(out + places, tl.load(x + places, unsafe if LOAD else safe), safe if LOAD else unsafe)


@pytest.mark.parametrize("load", [True, False])
def test_an_unsafe_mask_is_caught(load):
    linalg = to_linalg(_copy_by_unsafe_mask, {"x": "*fp32", "out": "*fp32", "t": "*i64"}, {"LOAD": load})
    assert unsafe_masks(linalg)


@pytest.mark.filterwarnings("ignore:Huawei's adapter crashed")
@pytest.mark.parametrize(("status", "tries"), [(-signal.SIGSEGV, 3), (1, 1)])
def test_a_kernel_on_which_the_adapter_always_fails_is_caught(monkeypatch, status, tries):
    adapter = Mock(side_effect=subprocess.CalledProcessError(status, "adapter", stderr=b""))
    monkeypatch.setattr("triton.backends.ascend.compiler.ttir_to_linalg", adapter)
    with pytest.raises(pytest.fail.Exception, match=f"_copy_by_unsafe_mask: status {status}"):
        to_linalg(_copy_by_unsafe_mask, {"x": "*fp32", "out": "*fp32", "t": "*i64"}, {"LOAD": True})
    assert adapter.call_count == tries
