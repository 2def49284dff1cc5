"""Compiles Triton's launches for NVIDIA's GPUs, and reads what the compiler made of them.

As a script, it prints the table of registers in docs/devices.md.
"""

import re
import subprocess
import tempfile
from typing import NamedTuple

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from atb_py.kernels.devices import backend_for
from atb_py.tiling.accelerator import A100, B200, H100

from model_launches import WORKLOADS, calls, pointer_types
from simulated import simulating

GPUS = {80: A100, 90: H100, 100: B200}  # by compute capability
REGISTERS, WARPS, BLOCKS = 65536, 64, 32  # that an SM of each holds
SHARED_RESERVE = 1024  # bytes that the system adds to each block

_first_workloads = {}  # by GPU and kernel


class Cubin(NamedTuple):
    name: str
    ptx: str
    registers: int  # of a thread
    spilled: int  # bytes, of a thread
    shared: int  # bytes, of a block
    warps: int

    def resident_warps(self, gpu):
        """How many an SM holds at once. A warp's registers come in lots of 256."""
        by_registers = REGISTERS // (-(-self.registers // 8) * 256) // self.warps
        by_memory = (GPUS[gpu].local_bytes + SHARED_RESERVE) // (self.shared + SHARED_RESERVE)
        return self.warps * min(by_registers, by_memory, WARPS // self.warps, BLOCKS)


def calls_on(gpu, function, inputs):
    backend_for(torch.device("cpu"))._platform = GPUS[gpu]
    return calls(function, inputs)


def due_calls(name, gpu):
    """Only products differ much between the GPUs, so of another kernel one variant stands for all, except on sm_90."""
    for call in calls_on(gpu, *WORKLOADS[name]):
        first = _first_workloads.setdefault((gpu, call.function.__name__), name)
        if first == name or gpu == 90 or "tl.dot(" in call.function.src:
            yield call


def compiled(call, gpu):
    names, pointers = call.function.arg_names, pointer_types(call)
    signature = {name: pointers.get(name, "constexpr") for name in names}
    constants = {name: value for name, value in call.constants.items() if name in names}
    options = {name: value for name, value in call.constants.items() if name not in names}
    aligned = {(names.index(name),): [["tt.divisibility", 16]] for name in pointers}
    source = triton.compiler.ASTSource(call.function, signature, constants, aligned)
    kernel = triton.compile(source, target=GPUTarget("cuda", gpu, 32), options=options)
    ptx, usage = kernel.asm["ptx"], _usage(kernel.asm["cubin"])
    # The stack also holds the arrays that the code declares, as CUDA's sine does for huge angles.
    declared = sum(map(int, re.findall(r"__local_depot\d+\[(\d+)\]", ptx)))
    spilled = max(usage["STACK"] - declared, 0)
    return Cubin(call.function.__name__, ptx, usage["REG"], spilled, kernel.metadata.shared, kernel.metadata.num_warps)


def _usage(cubin):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return {name: int(value) for name, value in re.findall(r"\b(REG|STACK):(\d+)", report)}


def _row(cubins, gpu):
    def spread(values):
        return f"{min(values)} to {max(values)}" if len(set(values)) > 1 else str(values[0])

    return f"{spread([cubin.registers for cubin in cubins])} | {spread([c.resident_warps(gpu) for c in cubins])}"


def main():
    found = {}
    for gpu in GPUS:
        for name in WORKLOADS:
            for call in due_calls(name, gpu):
                cubin = compiled(call, gpu)
                decodes = cubin.name == "attention" and "decode" in name
                found.setdefault(f"`{cubin.name}`" + ", decode" * decodes, {}).setdefault(gpu, []).append(cubin)
    print("| Kernel |", " | ".join(f"sm_{gpu}: registers | warps" for gpu in GPUS), "|")
    print("|---" * (1 + 2 * len(GPUS)) + "|")
    for name, by_gpu in sorted(found.items()):
        print(f"| {name} |", " | ".join(_row(by_gpu[gpu], gpu) for gpu in GPUS), "|")


if __name__ == "__main__":
    with pytest.MonkeyPatch.context() as monkeypatch, simulating(monkeypatch):
        main()
