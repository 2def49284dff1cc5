"""Choose: LLM's next tokens, on an accelerator, by vLLM's rules: temperature, min-p, top-k and then top-p."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from atb_py.kernels.lowering import Lowering
from atb_py.ops.base import checks as check
from atb_py.ops.base.op import Op, wide
from atb_py.tiling.base.spec import DType, TensorSpec
from atb_py.tiling.base.view import View
from atb_py.tiling.sampling.choose import ChooseTiling


class Draw(NamedTuple):
    """How one row's token is chosen. Tokens that tie at the edge of top-k or top-p are all kept."""

    temperature: float = 0.0  # 0 takes the first of the likeliest, whatever the rest says
    min_p: float = 0.0
    top_k: float = 0.0  # 0 keeps all
    top_p: float = 1.0
    uniform: float = 0.0  # in [0, 1): the place among the kept tokens' weights, in the order of their ids


@dataclass(frozen=True)
class Choose(Op):
    """logits [B, V] and a Draw for each row, in fp32 -> int32 [B]. A row whose largest is not finite gives -1."""

    inputs = ("logits", "draws")
    kernel = ChooseTiling
    only_enqueues = True

    def infer(self, logits: TensorSpec, draws: TensorSpec) -> list[TensorSpec]:
        check.floats(logits=logits)
        check.dtypes([DType.FLOAT32], draws=draws)
        check.shape("logits", logits, "batch", "vocabulary")
        check.shape("draws", draws, logits.shape[0], len(Draw._fields))
        return [TensorSpec(logits.shape[:1], DType.INT32)]

    def reference(self, logits: torch.Tensor, draws: torch.Tensor) -> list[torch.Tensor]:
        temperature, min_p, top_k, top_p, uniform = draws.split(1, 1)
        peak, last = wide(logits).amax(1, keepdim=True), logits.shape[1] - 1
        scores = (wide(logits) - peak) / temperature.clamp(min=1e-30)
        ranked = scores.sort(1, descending=True).values
        floor = ranked.gather(1, torch.where(top_k > 0, top_k - 1, last).long().clamp(max=last)).maximum(min_p.log())
        mass = (ranked.exp() * (ranked >= floor)).cumsum(1)
        edge = ranked.gather(1, (mass < top_p * mass[:, -1:]).sum(1, keepdim=True))
        totals = (scores.exp() * (scores >= torch.where(top_p < 1, edge, floor))).cumsum(1)
        drawn = ((totals <= uniform * totals[:, -1:]) & (totals < totals[:, -1:])).sum(1, keepdim=True)
        token = torch.where(temperature > 0, drawn, logits.argmax(1, keepdim=True))
        return [torch.where(peak.isfinite(), token, -1)[:, 0]]

    def lower(self, emit: Lowering, logits: View, draws: View, out: View) -> None:
        emit.launch(ChooseTiling(logits=emit.rows(logits), draws=emit.rows(draws), out=out))
