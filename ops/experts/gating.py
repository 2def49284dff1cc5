"""Gating: sorts the tokens' choices by expert."""

from dataclasses import dataclass

import torch
from pydantic import Field

from atb_py.errors import expect
from atb_py.kernels.lowering import Lowering
from atb_py.ops.base import checks as check
from atb_py.ops.base.op import Op
from atb_py.ops.base.param import Binding, Param
from atb_py.tiling.base.spec import DType, TensorSpec
from atb_py.tiling.base.view import View
from atb_py.tiling.experts.gating import MAX_EXPERTS, GatingTiling


class GatingParam(Param):
    """experts [T * K], positions = arange(T * K) -> token_index, cum_sum, original_index, {valid_count}.

    original_index is the stable argsort of the expert ids, and token_index is that over K = `topk_expert_num`.
    cum_sum [`cum_sum_num`] counts the choices up to and including each expert. With `device_expert`, only those
    experts are kept and counted, in ascending order; valid_count [1] says how many choices remain, and zeros follow.
    With `cum_sum_num=0` nothing is counted, and cum_sum is one value without a meaning.

    >>> sort = atb.Operation(atb.GatingParam(topk_expert_num=2, cum_sum_num=3))
    >>> [result.tolist() for result in sort.forward([tensor([2, 0, 0, 1]).int(), torch.arange(4).int()])]
    [[0, 1, 1, 0], [2, 3, 4], [1, 2, 3, 0]]
    """

    topk_expert_num: int = 1
    cum_sum_num: int = 0
    cum_sum_int64: bool = False
    device_expert: list[int] = Field(default_factory=list)

    def _bind(self) -> Binding:
        k, count, kept = self.topk_expert_num, self.cum_sum_num, tuple(sorted(self.device_expert))
        expect(0 <= count <= MAX_EXPERTS, "cum_sum_num", f"from 0 to {MAX_EXPERTS}", count)
        expect(1 <= k <= max(count, 1), "topk_expert_num", f"from 1 to {max(count, 1)}, by cum_sum_num", k)
        distinct = len(set(kept).intersection(range(count))) == len(kept)
        expect(distinct, "device_expert", f"distinct ids below {count}", self.device_expert)
        return Binding(Gating(k, count, DType.INT64 if self.cum_sum_int64 else DType.INT32, kept), Gating.inputs)


@dataclass(frozen=True)
class Gating(Op):
    inputs = ("experts", "positions")
    kernel = GatingTiling

    choices: int
    expert_count: int  # 0 sorts without counting
    count_dtype: DType
    device_experts: tuple[int, ...]

    @property
    def output_count(self) -> int:
        return 4 if self.device_experts else 3

    @property
    def _kept(self) -> tuple[int, ...]:
        return self.device_experts or tuple(range(self.expert_count or MAX_EXPERTS))

    def infer(self, experts: TensorSpec, positions: TensorSpec) -> list[TensorSpec]:
        check.indices(experts=experts, positions=positions)
        check.shape("experts", experts, "tokens * choices")
        check.shape("positions", positions, *experts.shape)
        expect(experts.numel % self.choices == 0, "experts", f"{self.choices} for each token", experts)
        expect(experts.numel < 2**31, "experts", "fewer than 2^31", experts)
        index = TensorSpec(experts.shape, DType.INT32)
        cum_sum = TensorSpec((len(self.device_experts) or self.expert_count or 1,), self.count_dtype)
        return [index, cum_sum, index, TensorSpec((1,), DType.INT32)][: self.output_count]

    def reference(self, experts: torch.Tensor, _positions: torch.Tensor) -> list[torch.Tensor]:
        experts, kept = experts.long(), torch.tensor(self._kept, device=experts.device)
        ids, order = experts.masked_fill(~torch.isin(experts, kept), MAX_EXPERTS).sort(stable=True)
        order, ends = order * (ids < MAX_EXPERTS), torch.searchsorted(ids, kept, right=True)
        return [order // self.choices, ends[: self.expert_count or 1], order, ends[-1:]][: self.output_count]

    def lower(
        self,
        emit: Lowering,
        experts: View,
        positions: View,
        token_index: View,
        cum_sum: View,
        original_index: View,
        valid_count: View | None = None,
    ) -> None:
        emit.launch(
            GatingTiling(
                experts=experts,
                positions=positions,
                token_index=token_index,
                cum_sum=cum_sum,
                original_index=original_index,
                valid_count=valid_count,
                choices=self.choices,
                expert_count=self.expert_count or MAX_EXPERTS,
                kept=self._kept,
            )
        )
