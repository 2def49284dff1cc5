"""Multinomial: draws indices in proportion to their weights, with replacement."""

from dataclasses import dataclass

import torch

from atb_py.errors import expect
from atb_py.kernels.lowering import Lowering
from atb_py.ops.base import checks as check
from atb_py.ops.base.op import Composed, Emitter, Op, Value
from atb_py.ops.base.param import Binding, Param
from atb_py.ops.movement.reshape import Reshape
from atb_py.ops.sampling.uniforms import check_seeds, draw
from atb_py.tiling.base.spec import DType, TensorSpec
from atb_py.tiling.base.view import View
from atb_py.tiling.sampling.multinomial import MultinomialTiling

_MAX_DRAWS = 2**21  # they are made in Python, when the call is planned


class MultinomialParam(Param):
    """probs [B, V] -> int32 [B, num_samples], at most 2^21 in all. A seed gives the same draws in every call.

    A row with a negative or non-finite weight, or with none above zero, gives -1.
    """

    num_samples: int = 1
    rand_seed: int = 0

    def _bind(self) -> Binding:
        expect(self.num_samples >= 1, "num_samples", "at least 1", self.num_samples)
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
        check.shape("probs", probs.spec, "batch", "vocabulary")
        batch = probs.shape[0]
        expect(batch * self.samples <= _MAX_DRAWS, "num_samples", "at most 2^21 in all rows", batch * self.samples)
        [u] = emit(Reshape((batch, self.samples)), draw(emit, self.seed, batch * self.samples))
        return emit(Multinomial(), probs, u)


@dataclass(frozen=True)
class Multinomial(Op):
    inputs = ("probs", "u")
    kernel = MultinomialTiling

    def infer(self, probs: TensorSpec, u: TensorSpec) -> list[TensorSpec]:
        check.floats(probs=probs)
        expect(1 <= probs.shape[1] < 2**31, "probs", "from 1 to 2^31 - 1 columns", probs)
        return [TensorSpec(u.shape, DType.INT32)]

    def reference(self, probs: torch.Tensor, u: torch.Tensor) -> list[torch.Tensor]:
        sums = probs.double().cumsum(1).contiguous()
        total = sums[:, -1:].contiguous()
        places = torch.searchsorted(sums, u * total, right=True).minimum(torch.searchsorted(sums, total))
        return [places.where((probs >= 0).all(1, keepdim=True) & (total > 0) & total.isfinite(), -1)]

    def lower(self, emit: Lowering, probs: View, u: View, out: View) -> None:
        emit.launch(MultinomialTiling(probs=emit.rows(probs), uniform=u, out=out))
