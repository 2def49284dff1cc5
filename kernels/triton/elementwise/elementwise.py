"""Element-wise chains. Each program is written out as a kernel of its own; its constants stay in the tiling."""

from atb_py.kernels.triton.common.kernel import Kernel, offsets
from atb_py.kernels.triton.common.programs import define, has_formulas, statements
from atb_py.tiling.base.spec import DType
from atb_py.tiling.elementwise.elementwise import ElementwiseTiling, Opcode

T = offsets(ElementwiseTiling, "out inputs program integers")

_WRAPPING = (Opcode.CONSTANT, Opcode.COPY, Opcode.NEG, Opcode.ADD, Opcode.SUB, Opcode.MUL)

_TEMPLATE = """\
def elementwise(
    out, {inputs}, t, ROWS: tl.constexpr, COLUMNS: tl.constexpr, ALIGN: tl.constexpr, ROW_ALIGN: tl.constexpr,
    PARTS: tl.constexpr, {steps}
):
    for block in range(tl.program_id(0), blocks(t), tl.num_programs(0)):
        for part in tl.static_range(PARTS):
            plane, rows, columns, in_rows, in_columns = locate(t, block, T.out, ROWS, COLUMNS, ALIGN, ROW_ALIGN, part)
            inside = in_rows & in_columns
            {body}
            write(tile_of(out, t, plane, rows, columns, T.out, STEP_0, ALIGN, ROW_ALIGN), {result}, inside)
"""


def _register(tiling: ElementwiseTiling) -> str:
    """Ascend takes a vector of int64 one value at a time. Sums and products need no more bits than their result."""
    if not tiling.integers:
        return "tl.float32"
    wraps = tiling.out.dtype == DType.INT32 and all(step.opcode in _WRAPPING for step in tiling.program)
    return "tl.int32" if wraps else "tl.int64"


def _source(tiling: ElementwiseTiling) -> str:
    count = len(tiling.inputs)
    values = [
        f"tl.load(tile_of(inputs_{i}, t, plane, rows, columns, T.inputs_{i}, STEP_{i + 1}, ALIGN, ROW_ALIGN), "
        f"in_rows if STEP_{i + 1} == '0' else inside)"
        for i in range(count)
    ]
    lines = statements(values, tiling.program, T.program, _register(tiling))
    last = f"r{len(lines) - 1}"
    return _TEMPLATE.format(
        inputs=", ".join(f"inputs_{i}" for i in range(count)),
        steps=", ".join(f"STEP_{i}: tl.constexpr" for i in range(count + 1)),
        body="\n            ".join(lines),
        result=f"tl.where({last} == 0, 0, 1)" if tiling.out.dtype == DType.BOOL else last,
    )


KERNEL = Kernel(T, lambda t: define("elementwise", _source(t), T), lambda t: has_formulas(t.program))
