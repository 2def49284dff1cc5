"""The element-wise op: a small program over broadcast inputs. Elewise, Activation and tracing all make it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from atb_py.errors import expect
from atb_py.kernels.formulas import evaluate
from atb_py.kernels.lowering import Lowering
from atb_py.kernels.schedule import TORCH_DTYPES
from atb_py.ops.base import checks as check
from atb_py.ops.base.op import Op
from atb_py.tiling.base.spec import FLOATS, DType, TensorSpec
from atb_py.tiling.base.view import View
from atb_py.tiling.elementwise.elementwise import ElementwiseTiling, Instruction, Opcode

TESTS = (Opcode.NOT, Opcode.LESS, Opcode.GREATER, Opcode.EQUAL, Opcode.AND, Opcode.OR)
_EXACT = {Opcode.CONSTANT, Opcode.COPY, Opcode.NEG, Opcode.ABS, Opcode.RELU, Opcode.ADD, Opcode.SUB, Opcode.MUL}
_EXACT |= {*TESTS, *(opcode for opcode in Opcode if opcode >= Opcode.MAXIMUM)}
_ROUNDINGS = {DType.FLOAT16: Opcode.ROUND_FLOAT16, DType.BFLOAT16: Opcode.ROUND_BFLOAT16}
REAL = [dtype for dtype in DType if dtype not in (DType.NONE, DType.COMPLEX64, DType.UINT64, DType.FLOAT64)]


@dataclass(frozen=True)
class Elementwise(Op):
    """A small program on `arity` tensors that broadcast. Torch's element-wise functions are traced to it.

    >>> add = plain(Opcode.ADD)
    >>> isinstance(add, Elementwise), add.infer(TensorSpec([4, 1], "float32"), TensorSpec([8], "float32"))
    (True, [float32[4, 8]])
    """

    kernel = ElementwiseTiling
    only_enqueues = True

    arity: int
    program: tuple[Instruction, ...]
    dtype: DType | None = None  # of the result; by default as torch promotes
    floating: bool = False  # computes in fp32 even if the inputs are integers

    @property
    def name(self) -> str:
        opcodes = [i.opcode for i in self.program if i.opcode != Opcode.CONSTANT]
        return opcodes[0].name.title().replace("_", "") if len(opcodes) == 1 else "Elementwise"

    @property
    def input_names(self) -> tuple[str, ...]:
        return ("x", "y")[: self.arity] if self.arity <= 2 else tuple(f"x{i}" for i in range(self.arity))

    @property
    def is_cast(self) -> bool:
        return self.dtype is not None and self == cast(self.dtype)

    def on_integers(self, any_float_input: bool) -> bool:
        exact = all(i.opcode in _EXACT for i in self.program)
        return exact and not (any_float_input or self.floating or self.dtype in FLOATS)

    def infer(self, *inputs: TensorSpec) -> list[TensorSpec]:
        expect(self.dtype in (None, *REAL), "the result", "a real type of a kernel", self.dtype)
        return [TensorSpec(check.broadcast(self.input_names, inputs), self.result_dtype(inputs))]

    def result_dtype(self, inputs: Sequence[TensorSpec]) -> DType:
        check.dtypes(REAL, **dict(zip(self.input_names, inputs, strict=True)))
        if self.dtype:
            return self.dtype
        if self.program[-1].opcode in TESTS:
            return DType.BOOL
        floats = [spec for spec in inputs if spec.dtype in FLOATS]
        if not floats and not self.on_integers(False):
            return DType.FLOAT32
        # As in torch, floats outrank integers, and tensors outrank scalars.
        voters = floats or inputs
        dtypes = {spec.dtype for spec in voters if spec.rank} or {spec.dtype for spec in voters}
        dtype = dtypes.pop()
        for other in dtypes:
            signed = [TORCH_DTYPES[DType.INT64 if d == DType.UINT32 else d] for d in (dtype, other)]
            dtype = DType.of(torch.promote_types(*signed))
        has_constant = any(i.opcode == Opcode.CONSTANT for i in self.program)
        return DType.INT64 if dtype == DType.BOOL and has_constant else dtype

    def reference(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        integers = self.on_integers(any(x.is_floating_point() for x in inputs))
        return [evaluate(self.program, inputs, integers=integers)]

    def can_write(self, out: View) -> bool:
        return out.has_even_rows

    def lower(self, emit: Lowering, *views: View) -> None:
        *inputs, out = views
        emit.launch(
            ElementwiseTiling(
                out=out,
                inputs=tuple(x.expand(out.shape) for x in inputs),
                program=self.program,
                integers=self.on_integers(any(x.dtype in FLOATS for x in inputs)),
            )
        )


class ProgramWriter:
    """Joins element-wise ops into one program. Its inputs are the first registers."""

    def __init__(self, arity: int) -> None:
        self._arity = arity
        self.program: tuple[Instruction, ...] = ()

    def apply(self, op: Elementwise, *registers: int) -> int:
        """Gives the register of the result."""
        local = list(registers)
        for step in op.program:
            a, b, c, *_ = *(local[i] for i in step.operands), 0, 0, 0
            local.append(self._arity + len(self.program))
            self.program += (replace(step, a=a, b=b, c=c),)
        return local[-1]


def plain(opcode: Opcode, dtype: DType | None = None) -> Elementwise:
    """One instruction, on as many tensors as it reads.

    >>> plain(Opcode.MUL).reference(tensor([2.0]), tensor([3.0]))
    [tensor([6.])]
    """
    return Elementwise(opcode.arity, (Instruction(opcode, *range(opcode.arity)),), dtype)


def constant(value: float) -> Instruction:
    whole = value if isinstance(value, int) and -(2**63) <= value < 2**63 else 0
    if value == 0 and math.copysign(1, value) < 0:
        whole = -1  # unused in a float program; it keeps -0.0 from comparing equal to 0.0, and being merged with it
    return Instruction(Opcode.CONSTANT, constant=float(value), integer=whole)


def with_scalar(opcode: Opcode, scalar: float, *, scalar_first: bool = False) -> Elementwise:
    operation = Instruction(opcode, 1, 0) if scalar_first else Instruction(opcode, 0, 1)
    return Elementwise(1, (constant(scalar), operation), floating=not isinstance(scalar, int))


def cast(dtype: DType) -> Elementwise:
    """The rounding is an instruction, so that it survives fusion."""
    return plain(_ROUNDINGS.get(dtype, Opcode.COPY), dtype)
