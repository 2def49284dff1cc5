"""ATB's WithStride operations are told how an input lies in its buffer. A torch view knows that itself."""

from dataclasses import dataclass

from torch import Tensor

from atb_py.kernels.lowering import Lowering
from atb_py.ops.base import checks as check
from atb_py.ops.base.op import Composed, Emitter, Op, Value
from atb_py.ops.base.param import Binding
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.view import View
from atb_py.tiling.movement.stride_check import StrideCheckTiling


@dataclass(frozen=True)
class StrideCheck(Op):
    """Refuses strides that would read x in another way than torch does."""

    inputs = ("x", "strides", "offset")
    kernel = StrideCheckTiling
    pure = False

    @property
    def output_count(self) -> int:
        return 0

    def infer(self, x: TensorSpec, strides: TensorSpec, offset: TensorSpec) -> list[TensorSpec]:
        check.indices(strides=strides, offset=offset)
        check.shape("strides", strides, x.rank)
        check.shape("offset", offset, 1)
        return []

    def reference(self, *_: Tensor) -> list[Tensor]:
        return []

    def lower(self, emit: Lowering, x: View, strides: View, _offset: View) -> None:
        emit.launch(StrideCheckTiling(x=x, strides=strides))


@dataclass(frozen=True)
class WithStrides(Composed):
    """An op's own inputs, then the strides of those in `strided`, and then their offsets."""

    plain: Binding
    strided: tuple[str, ...]

    @property
    def name(self) -> str:
        return f"{self.plain.op.name}WithStride"

    @property
    def input_names(self) -> tuple[str, ...]:
        return (*self.plain.inputs, *(f"{name}_{part}" for part in ("strides", "offset") for name in self.strided))

    @property
    def output_count(self) -> int:
        return self.plain.result_count

    def compose(self, emit: Emitter, *inputs: Value) -> list[Value]:
        given = dict(zip(self.input_names, inputs, strict=True))
        for name in self.strided:
            emit(StrideCheck(), given[name], given[f"{name}_strides"], given[f"{name}_offset"])
        return emit(self.plain.op, *map(given.get, self.plain.op.input_names))


def with_strides(plain: Binding, *strided: str) -> Binding:
    op = WithStrides(plain, tuple(name for name in strided if name in plain.inputs))
    return Binding(op, op.input_names)
