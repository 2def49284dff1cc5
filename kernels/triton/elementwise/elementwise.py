"""Element-wise chains. Each program is written out as a kernel of its own; its constants stay in the tiling."""

import hashlib
import linecache
from functools import cache
from typing import Any

import triton
import triton.language as tl
from atb_py.kernels.triton.common import functions, strided, tiles
from atb_py.kernels.triton.common.kernel import Kernel, offsets
from atb_py.tiling.base.spec import DType
from atb_py.tiling.base.struct import words
from atb_py.tiling.elementwise.elementwise import ElementwiseTiling, Instruction, Opcode

T = offsets(ElementwiseTiling, "out inputs program integers")
_INSTRUCTION = offsets(Instruction, "constant integer")

_FORMULAS = {
    Opcode.COPY: "{a}",
    Opcode.ROUND_FLOAT16: "{a}.to(tl.float16)",
    Opcode.ROUND_BFLOAT16: "{a}.to(tl.bfloat16)",
    Opcode.NEG: "{a} * -1",
    Opcode.ABS: "tl.abs({a})",
    Opcode.SQRT: "tl.sqrt({a})",
    Opcode.RSQRT: "tl.rsqrt({a})",
    Opcode.EXP: "tl.exp({a})",
    Opcode.LOG: "log({a})",
    Opcode.SIN: "tl.sin({a})",
    Opcode.COS: "tl.cos({a})",
    Opcode.TAN: "tl.sin({a}) / tl.cos({a})",
    Opcode.TANH: "tanh({a})",
    Opcode.SIGMOID: "sigmoid({a})",
    Opcode.SILU: "{a} * sigmoid({a})",
    Opcode.RELU: "tl.where({a} < 0, 0, {a})",
    Opcode.GELU: "{a} * 0.5 * (1 + tl.erf({a} * 0.7071067811865476))",
    Opcode.GELU_TANH: "{a} * sigmoid({a} * (1.5957691216057308 + 0.07135481627260025 * {a} * {a}))",
    Opcode.ERF: "tl.erf({a})",
    Opcode.NOT: "{a} == 0",
    Opcode.ADD: "{a} + {b}",
    Opcode.SUB: "{a} - {b}",
    Opcode.MUL: "{a} * {b}",
    Opcode.DIV: "{a} / {b}",
    Opcode.LESS: "{a} < {b}",
    Opcode.GREATER: "{a} > {b}",
    Opcode.EQUAL: "{a} == {b}",
    Opcode.AND: "tl.where({a} == 0, 0, tl.where({b} == 0, 0, 1))",
    Opcode.OR: "tl.where(({a} == 0) & ({b} == 0), 0, 1)",
    Opcode.MAXIMUM: "tl.where({a} < {b}, {b}, tl.where({b} == {b}, {a}, {b}))",
    Opcode.MINIMUM: "tl.where({a} > {b}, {b}, tl.where({b} == {b}, {a}, {b}))",
    Opcode.SELECT: "tl.where({a} == 0, {c}, {b})",
}

_WRAPPING = (Opcode.CONSTANT, Opcode.COPY, Opcode.NEG, Opcode.ADD, Opcode.SUB, Opcode.MUL)

_TEMPLATE = """\
def elementwise(out, {inputs}, t, ROWS: tl.constexpr, COLUMNS: tl.constexpr, ALIGN: tl.constexpr, {steps}):
    for block in range(tl.program_id(0), blocks(t), tl.num_programs(0)):
        plane, rows, columns, in_rows, in_columns = locate(t, block, T.out, ROWS, COLUMNS, ALIGN)
        inside = in_rows & in_columns
        {body}
        write(tile_of(out, t, plane, rows, columns, T.out, STEP_0, ALIGN), {result}, inside)
"""
_SCOPE = {**vars(tiles), **vars(strided), **vars(functions), "T": T, "tl": tl, "__name__": __name__}


def _register(tiling: ElementwiseTiling) -> str:
    """Ascend takes a vector of int64 one value at a time. Sums and products need no more bits than their result."""
    if not tiling.integers:
        return "tl.float32"
    wraps = tiling.out.dtype == DType.INT32 and all(step.opcode in _WRAPPING for step in tiling.program)
    return "tl.int32" if wraps else "tl.int64"


def _source(tiling: ElementwiseTiling) -> str:
    count = len(tiling.inputs)
    values = [
        f"tl.load(tile_of(inputs_{i}, t, plane, rows, columns, T.inputs_{i}, STEP_{i + 1}, ALIGN), "
        f"in_rows if STEP_{i + 1} == '0' else inside)"
        for i in range(count)
    ]
    for i, step in enumerate(tiling.program):
        if step.opcode == Opcode.CONSTANT:
            start = T.program + 1 + i * words(Instruction)
            integer, real = f"tl.load(t + {start + _INSTRUCTION.integer})", f"real(t, {start + _INSTRUCTION.constant})"
            values.append(integer if tiling.integers else real)
        else:
            values.append(_FORMULAS[step.opcode].format(a=f"r{step.a}", b=f"r{step.b}", c=f"r{step.c}"))
    register, last = _register(tiling), f"r{len(values) - 1}"
    return _TEMPLATE.format(
        inputs=", ".join(f"inputs_{i}" for i in range(count)),
        steps=", ".join(f"STEP_{i}: tl.constexpr" for i in range(count + 1)),
        body="\n        ".join(f"r{i} = ({value}).to({register})" for i, value in enumerate(values)),
        result=f"tl.where({last} == 0, 0, 1)" if tiling.out.dtype == DType.BOOL else last,
    )


@cache
def _define(source: str) -> Any:
    # Triton asks `inspect` for a function's source, which finds it in the line cache.
    name = f"<elementwise {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    scope = dict(_SCOPE)
    exec(compile(source, name, "exec"), scope)
    return triton.jit(scope["elementwise"])


KERNEL = Kernel(
    T,
    lambda tiling: _define(_source(tiling)),
    lambda tiling: all(step.opcode in _FORMULAS or step.opcode == Opcode.CONSTANT for step in tiling.program),
)
