"""Multinomial: draws indices by their probabilities, with replacement."""

from dataclasses import dataclass

import torch

from atb_py.errors import expect
from atb_py.kernels.lowering import Lowering
from atb_py.ops.base import checks as check
from atb_py.ops.base.op import Composed, Emitter, Op, Value
from atb_py.ops.base.param import Binding, Param
from atb_py.ops.sampling.uniforms import ClockUniforms, Uniforms, check_seeds
from atb_py.tiling.base.spec import DType, TensorSpec
from atb_py.tiling.base.view import View
from atb_py.tiling.sampling.multinomial import MultinomialTiling

_CLOCK = 0xFFFFFFFF
_MAX_DRAWS = 2**21  # they are made in Python, when the call is planned


class MultinomialParam(Param):
    """probs [B, V] -> int32 [B, num_samples], at most 2^21 for a row.

    As in ATB, sample z of every row is the first index whose running sum reaches the seed's z-th number, or 0 if none
    does: rows are not normalised. A seed gives the same numbers in every call, but 0xffffffff stands for the clock.

    >>> atb.Operation(atb.MultinomialParam(num_samples=2)).forward([tensor([[0.0, 0.0, 1.0]])])
    [tensor([[2, 2]], dtype=torch.int32)]
    """

    num_samples: int = 1
    rand_seed: int = 0

    def _bind(self) -> Binding:
        expect(1 <= self.num_samples <= _MAX_DRAWS, "num_samples", "from 1 to 2^21", self.num_samples)
        check_seeds("rand_seed", self.rand_seed)
        return Binding(SeededMultinomial(self.num_samples, self.rand_seed), SeededMultinomial.inputs)


@dataclass(frozen=True)
class SeededMultinomial(Composed):
    inputs = ("probs",)

    samples: int
    seed: int

    @property
    def name(self) -> str:
        return "Multinomial"

    def compose(self, emit: Emitter, probs: Value) -> list[Value]:
        numbers = ClockUniforms(self.samples) if self.seed == _CLOCK else Uniforms((self.seed,), self.samples)
        return emit(Multinomial(half_sums=probs.dtype == DType.FLOAT16), probs, *emit(numbers))


@dataclass(frozen=True)
class Multinomial(Op):
    inputs = ("probs", "u")
    kernel = MultinomialTiling

    half_sums: bool  # each running sum is rounded to fp16, in which ATB holds them

    def infer(self, probs: TensorSpec, u: TensorSpec) -> list[TensorSpec]:
        check.floats(probs=probs)
        check.shape("probs", probs, "batch", "vocabulary")
        expect(1 <= probs.shape[1] < 2**31, "probs", "from 1 to 2^31 - 1 columns", probs)
        return [TensorSpec((probs.shape[0], *u.shape), DType.INT32)]

    def reference(self, probs: torch.Tensor, u: torch.Tensor) -> list[torch.Tensor]:
        sums = probs.double().cumsum(1).float()
        sums = sums.half().float() if self.half_sums else sums
        largest = sums.masked_fill(sums.isnan(), -torch.inf).cummax(1).values.contiguous()
        places = torch.searchsorted(largest, u.float().expand(len(probs), -1).contiguous())
        return [places % probs.shape[1]]

    def lower(self, emit: Lowering, probs: View, u: View, out: View) -> None:
        emit.launch(MultinomialTiling(probs=emit.rows(probs), uniform=u, out=out, half_sums=self.half_sums))
