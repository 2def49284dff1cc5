"""sin, cos and tan in one pass."""

import triton
import triton.language as tl
from atb_py.extend.triton import Kernel, blocks, offsets, part_of_span, read, size, write
from atb_py.tiling.trig import TrigTiling

T = offsets(TrigTiling, "x sin cos tan")


@triton.jit
def trig(x, sin, cos, tan, t, COLUMNS: tl.constexpr, ALIGN: tl.constexpr, PARTS: tl.constexpr):
    for block in range(tl.program_id(0), blocks(t), tl.num_programs(0)):
        for part in tl.static_range(PARTS):
            places, inside = part_of_span(block * COLUMNS, size(t, T.x, 0), COLUMNS, ALIGN, part)
            angles = read(x + places, inside)
            sines, cosines = tl.sin(angles), tl.cos(angles)
            write(sin + places, sines, inside)
            write(cos + places, cosines, inside)
            if tan is not None:
                write(tan + places, sines / cosines, inside)


KERNEL = Kernel(T, trig)
