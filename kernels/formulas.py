"""An element-wise program in torch: the op's reference, and its launch on a device that has no kernel for it."""

from collections.abc import Callable, Sequence

import torch

from atb_py.tiling.elementwise.elementwise import Instruction, Opcode

_FORMULAS: dict[Opcode, Callable[..., torch.Tensor]] = {
    Opcode.COPY: torch.clone,
    Opcode.ROUND_FLOAT16: torch.Tensor.half,
    Opcode.ROUND_BFLOAT16: torch.Tensor.bfloat16,
    Opcode.SILU: torch.nn.functional.silu,
    Opcode.GELU: torch.nn.functional.gelu,
    Opcode.GELU_TANH: lambda x: torch.nn.functional.gelu(x, approximate="tanh"),
    Opcode.NOT: torch.logical_not,
    Opcode.EQUAL: torch.eq,
    Opcode.AND: torch.logical_and,
    Opcode.OR: torch.logical_or,
    Opcode.SELECT: lambda condition, a, b: torch.where(condition != 0, a, b),
}  # the others have torch's names


def evaluate(program: Sequence[Instruction], inputs: Sequence[torch.Tensor], *, integers: bool) -> torch.Tensor:
    """In int64, or else in fp32 or wider. The caller rounds the result."""
    widest = torch.float64 if any(x.dtype == torch.float64 for x in inputs) else torch.float32
    # As in torch, an integer that meets a float is first rounded to fp32.
    rounded = (x if integers or x.is_floating_point() else x.float() for x in inputs)
    registers = [x.to(torch.int64 if integers else widest) for x in rounded]
    for step in program:
        if step.opcode == Opcode.CONSTANT:
            result = registers[0].new_full((), step.integer if integers else step.constant)
        else:
            formula = _FORMULAS.get(step.opcode) or getattr(torch, step.opcode.name.lower())
            result = formula(*(registers[i] for i in step.operands))
        registers.append(result.to(registers[0].dtype))
    return registers[-1]
