"""FusedAddTopkDiv: DeepSeek's routing, by sigmoid scores, a bias and groups."""

from atb_py.errors import expect
from atb_py.ops.base.param import Binding, Param
from atb_py.ops.elementwise.activation import ActivationType
from atb_py.ops.experts.route import Route
from atb_py.tiling.experts.route import ExpertGroups, Normalizing, Scores


class FusedAddTopkDivParam(Param):
    """x [T, E], bias [E], {mapping_num [E], mapping_table [E, any]} -> fp32 weights [T, k], int32 ids [T, k].

    The experts are ranked by sigmoid(x) + bias. Each of `group_num` groups counts its `n` largest, and outside the
    best `group_topk` that score is 0. The weights are the sigmoids alone; `is_norm` makes them sum to `scale`.
    With `enable_expert_mapping`, an id e becomes one of the first mapping_num[e] in its row of the table.

    >>> choose = atb.Operation(atb.FusedAddTopkDivParam(group_num=2, group_topk=1, n=1, k=2))
    >>> weights, ids = choose.forward([zeros(1, 4), tensor([0.0, 0.0, 1.0, 2.0])])
    >>> weights.tolist(), ids.tolist()
    ([[0.5, 0.5]], [[3, 2]])
    """

    group_num: int = 1
    group_topk: int = 1
    n: int = 1
    k: int = 1
    activation_type: ActivationType = ActivationType.ACTIVATION_SIGMOID
    is_norm: bool = True
    scale: float = 1.0
    enable_expert_mapping: bool = False

    def _bind(self) -> Binding:
        self._only_default("activation_type")
        expect(1 <= self.group_topk <= self.group_num, "group_topk", f"from 1 to {self.group_num}", self.group_topk)
        expect(self.n >= 1, "n", "at least 1", self.n)
        groups = ExpertGroups(self.group_num, self.group_topk, self.n, outside=0.0)
        op = Route(self.k, Scores.SIGMOID, Normalizing(self.is_norm), groups, self.scale if self.is_norm else 1.0)
        return Binding(op, op.inputs if self.enable_expert_mapping else op.inputs[:2])
