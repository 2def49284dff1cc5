"""The Params that have no meaning off Ascend. They can be made, and `Operation` refuses them."""

from typing import ClassVar

from atb_py.errors import AtbError
from atb_py.ops.base.param import Binding, Param


class RefusedParam(Param):
    _reason: ClassVar[str]

    def _bind(self) -> Binding:
        raise AtbError(f"{type(self).__name__.removesuffix('Param')} is not supported: {self._reason}")


class LinearSparseParam(RefusedParam):
    """A matrix product with an int8 weight in the compressed format of the Ascend 310P.

    >>> atb.Operation(atb.LinearSparseParam())
    Traceback (most recent call last):
    atb_py.AtbError: LinearSparseParam: LinearSparse is not supported: ...
    """

    _reason: ClassVar = "only the Ascend 310P reads its compressed weights, whose format ATB does not describe"

    transpose_a: bool = False
    transpose_b: bool = True
    tiling_k: int = 8
    tiling_n: int = 8
