"""Writes an element-wise program out as Triton source. Its constants stay in the tiling."""

import hashlib
import linecache
from collections.abc import Sequence
from functools import cache
from typing import Any

import triton
import triton.language as tl
from atb_py.kernels.triton.common import functions, strided, tiles
from atb_py.kernels.triton.common.kernel import offsets
from atb_py.tiling.base.struct import words
from atb_py.tiling.elementwise.elementwise import Instruction, Opcode

_INSTRUCTION = offsets(Instruction, "constant integer")
_SCOPE = {**vars(tiles), **vars(strided), **vars(functions), "tl": tl, "__name__": __name__}

# On CUDA, `/` and `tl.sqrt` are approximate, and a cast to an integer would show it: 41 / 41 is then less than 1.
_FORMULAS = {
    Opcode.COPY: "{a}",
    Opcode.ROUND_FLOAT16: "{a}.to(tl.float16)",
    Opcode.ROUND_BFLOAT16: "{a}.to(tl.bfloat16)",
    Opcode.NEG: "{a} * -1",
    Opcode.ABS: "tl.abs({a})",
    Opcode.SQRT: "tl.sqrt_rn({a})",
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
    Opcode.DIV: "tl.div_rn({a}, {b})",
    Opcode.LESS: "{a} < {b}",
    Opcode.GREATER: "{a} > {b}",
    Opcode.EQUAL: "{a} == {b}",
    Opcode.AND: "tl.where({a} == 0, 0, tl.where({b} == 0, 0, 1))",
    Opcode.OR: "tl.where(({a} == 0) & ({b} == 0), 0, 1)",
    Opcode.MAXIMUM: "tl.where({a} < {b}, {b}, tl.where({b} == {b}, {a}, {b}))",
    Opcode.MINIMUM: "tl.where({a} > {b}, {b}, tl.where({b} == {b}, {a}, {b}))",
    Opcode.SELECT: "tl.where({a} == 0, {c}, {b})",
}


def has_formulas(program: Sequence[Instruction]) -> bool:
    return all(step.opcode in _FORMULAS or step.opcode == Opcode.CONSTANT for step in program)


def statements(
    inputs: Sequence[str], program: Sequence[Instruction], field: int, register: str = "tl.float32"
) -> list[str]:
    """One for each register: r0, r1 and so on. `field` is where the program lies in the tiling."""
    values = list(inputs)
    for i, step in enumerate(program):
        if step.opcode == Opcode.CONSTANT:
            start = field + 1 + i * words(Instruction)
            integer, real = f"tl.load(t + {start + _INSTRUCTION.integer})", f"real(t, {start + _INSTRUCTION.constant})"
            values.append(real if register == "tl.float32" else integer)
        else:
            values.append(_FORMULAS[step.opcode].format(a=f"r{step.a}", b=f"r{step.b}", c=f"r{step.c}"))
    return [f"r{i} = ({value}).to({register})" for i, value in enumerate(values)]


@cache
def define(name: str, source: str, fields: Any = None) -> Any:
    """The function of that name, whose source knows `fields` as T."""
    # Triton asks `inspect` for a function's source, which finds it in the line cache.
    file = f"<{name} {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    scope = _SCOPE | {"T": fields}
    exec(compile(source, file, "exec"), scope)
    return triton.jit(scope[name])
