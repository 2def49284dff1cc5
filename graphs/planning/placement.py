"""Where a result is best written: where the transposes and concatenations after it would otherwise copy it."""

from collections.abc import Callable

from atb_py.graphs.ir.graph import Node, Value
from atb_py.ops.movement.concat import Concat
from atb_py.ops.movement.reshape import Reshape
from atb_py.ops.movement.transpose import Transpose
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.view import View

_MAX_STEPS = 4  # from a result to the memory that it goes to


class Placement:
    def __init__(self, temporary: Callable[[TensorSpec], View]) -> None:
        self._temporary = temporary
        self._joined: dict[Node, View] = {}  # the results of concatenations, placed before their parts

    def place(self, node: Node, value: Value, steps: int = _MAX_STEPS) -> View:
        """For one of the node's outputs."""
        if node in self._joined:
            return self._joined[node]
        wanted = None if value.is_written else self._wanted(value, steps)
        return wanted if wanted and node.op.can_write(wanted) else self._temporary(value.spec)

    def _wanted(self, value: Value, steps: int) -> View | None:
        user = value.only_user
        if not user or not steps or user.given.count(value) > 1:
            return None
        if isinstance(user.op, Concat):
            axis, [whole] = user.op.axis, user.outputs
            self._joined[user] = self.place(user, whole, steps - 1)
            start = sum(part.shape[axis] for part in user.given[: user.given.index(value)])
            return self._joined[user].narrow(axis, start, value.shape[axis])
        if isinstance(user.op, Reshape):
            later = self._wanted(user.outputs[0], steps - 1)
            return later and later.reshaped(value.shape)
        if isinstance(user.op, Transpose):
            [result], perm = user.outputs, user.op.perm
            later = self._wanted(result, steps - 1) or self._temporary(result.spec)
            return later.permute(*map(perm.index, range(len(perm))))
        return None
