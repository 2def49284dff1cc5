"""An RMSNorm that is spelled out, as x * rsqrt(mean(x * x) + eps) * weight, becomes RmsNorm."""

from atb_py.graphs.ir.graph import Node, Value
from atb_py.graphs.passes.matching import either_way, made_by, op_of, scalar_of
from atb_py.graphs.passes.rewriting import Rewrite, rule
from atb_py.ops.elementwise.elementwise import Elementwise, cast, plain
from atb_py.ops.elementwise.reduce import Reduce
from atb_py.ops.norms.rms_norm import RmsNorm
from atb_py.tiling.base.spec import FLOATS, DType
from atb_py.tiling.elementwise.elementwise import Opcode
from atb_py.tiling.elementwise.reduce import Reduction

_WIDEN = cast(DType.FLOAT32)


@rule("RMSNorm from its formula", Elementwise)
def formula(node: Node, rewrite: Rewrite) -> None:
    if node.op == plain(Opcode.MUL):
        candidates = [(x, made_by(factor, plain(Opcode.RSQRT))) for x, factor in either_way(node)]
    elif node.op == plain(Opcode.DIV):
        candidates = [(node.given[0], made_by(node.given[1], plain(Opcode.SQRT)))]
    else:
        return
    for x, root in candidates:
        add = root and root.given[0].producer
        if not add or (eps := scalar_of(add, Opcode.ADD)) is None:
            continue
        mean = made_by(add.given[0], Reduce(Reduction.MEAN, (x.spec.rank - 1,), keep=True))
        square = mean and made_by(mean.given[0], plain(Opcode.MUL))
        if not square or square.given[0] is not square.given[1]:
            continue
        squared, widening = square.given[0], made_by(square.given[0], _WIDEN)
        if squared is x or (widening and widening.given[0] is x):
            rewrite.take(root, add, mean, square)
            rewrite.replace(node.outputs, rewrite.emit(RmsNorm(eps), squared))
            return


def _plain_norm(value: Value) -> Node | None:
    """An RmsNorm of the last axis, with nothing fused into it."""
    norm = made_by(value, RmsNorm)
    if not norm or norm.op != RmsNorm(op_of(norm, RmsNorm).eps) or norm.input("residual") or norm.input("bias"):
        return None
    return norm if value.only_user else None


@rule("weight into the RMSNorm", Elementwise)
def weight(node: Node, rewrite: Rewrite) -> None:
    for normed, gamma in either_way(node) if node.op == plain(Opcode.MUL) else ():
        norm = _plain_norm(normed)
        if norm and not norm.input("gamma") and gamma.spec.rank == 1 and gamma.shape == normed.shape[-1:]:
            rewrite.take(norm)
            rewrite.replace(node.outputs, rewrite.emit(norm.op, norm.given[0], gamma))
            return


@rule("casts into the RMSNorm", Elementwise)
def casts(node: Node, rewrite: Rewrite) -> None:
    """The kernel works in fp32 and rounds once, which is just what the casts around the norm ask for."""
    dtype = node.outputs[0].dtype
    norm = _plain_norm(node.given[0]) if dtype in FLOATS and node.op == cast(dtype) else None
    widening = norm and made_by(norm.given[0], _WIDEN)
    if norm and widening and widening.given[0].dtype == dtype:
        rewrite.take(norm, widening if widening.outputs[0].only_user else None)
        rewrite.replace(node.outputs, rewrite.emit(norm.op, widening.given[0], *norm.inputs[1:]))
