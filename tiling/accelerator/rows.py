"""Kernels whose block is a tile of rows and columns."""

import math

from atb_py.tiling.accelerator.tiles import alignment, capacity, decided, tile, tile_shape
from atb_py.tiling.base.heads import NormKind
from atb_py.tiling.base.platform import Platform, ceil_div, power_of_two
from atb_py.tiling.base.struct import Tiling
from atb_py.tiling.colwise_mul import ColwiseMulTiling
from atb_py.tiling.elementwise.swiglu import SwigluTiling
from atb_py.tiling.movement.gather import GatherTiling
from atb_py.tiling.movement.unpad import UnpadTiling
from atb_py.tiling.norms.norm import NormTiling
from atb_py.tiling.norms.softmax import SoftmaxTiling
from atb_py.tiling.pad import PadTiling
from atb_py.tiling.rope_matrix import RopeMatrixTiling
from atb_py.tiling.trig import TrigTiling


@tile.register
def _norm(tiling: NormTiling, platform: Platform) -> Tiling:
    count, width = tiling.x.shape
    rows, columns = tile_shape(platform, width, arrays=16)
    align = alignment(platform, tiling.x, tiling.residual)
    centred = tiling.kind == NormKind.LAYER
    return decided(tiling, ceil_div(count, rows), ROWS=rows, COLUMNS=columns, ALIGN=align, CENTRED=centred)


@tile.register
def _softmax(tiling: SoftmaxTiling, platform: Platform) -> Tiling:
    count, width = tiling.x.shape
    rows, columns = tile_shape(platform, width, arrays=12)
    align = alignment(platform, tiling.x, tiling.out)
    return decided(tiling, ceil_div(count, rows), ROWS=rows, COLUMNS=columns, ALIGN=align)


@tile.register
def _swiglu(tiling: SwigluTiling, platform: Platform) -> Tiling:
    count, width = tiling.out.shape
    rows, columns = tile_shape(platform, width, arrays=12)
    blocks = ceil_div(count, rows) * ceil_div(width, columns)
    return decided(tiling, blocks, ROWS=rows, COLUMNS=columns, ALIGN=alignment(platform, tiling.x, tiling.out))


@tile.register
def _trig(tiling: TrigTiling, platform: Platform) -> Tiling:
    columns = capacity(platform, arrays=24) // 2  # the reduction of an angle takes many registers
    return decided(tiling, ceil_div(tiling.x.numel, columns), COLUMNS=columns)


@tile.register
def _colwise_mul(tiling: ColwiseMulTiling, platform: Platform) -> Tiling:
    count, width = tiling.mat.shape
    rows, floats = tile_shape(platform, 2 * max(width, 1), arrays=24)
    blocks = ceil_div(count, rows) * ceil_div(2 * width, floats)
    return decided(tiling, blocks, ROWS=rows, COLUMNS=floats, ALIGN=alignment(platform, tiling.mat))


@tile.register
def _rope_matrix(tiling: RopeMatrixTiling, platform: Platform) -> Tiling:
    batch, heads, positions, width = tiling.x.shape
    rows, columns = 32, min(max(power_of_two(width), 16), 128)
    blocks = batch * heads * ceil_div(positions, rows) * ceil_div(width, columns)
    align = alignment(platform, tiling.x, tiling.y, tiling.sin, tiling.cos)
    return decided(tiling, blocks, ROWS=rows, COLUMNS=columns, DEPTH=min(columns, 64), ALIGN=align)


@tile.register
def _copying_rows(tiling: GatherTiling | PadTiling, platform: Platform) -> Tiling:
    *rows, width = tiling.out.shape
    _, columns = tile_shape(platform, width, arrays=12, itemsize=1)
    blocks = math.prod(rows) * ceil_div(width, columns)
    return decided(tiling, blocks, COLUMNS=columns, ALIGN=alignment(platform, tiling.x))


@tile.register
def _unpad(tiling: UnpadTiling, platform: Platform) -> Tiling:
    return decided(tiling, tiling.input_ids.shape[0], COLUMNS=512)
