"""What the collectives share: the ranks that take part, and the exchanges between them, over torch.distributed."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from typing import Annotated, Any, ClassVar, Self

import torch
import torch.distributed as dist
from pydantic import BeforeValidator, InstanceOf, PlainSerializer, WithJsonSchema

from atb_py.errors import AtbError, expect
from atb_py.ops.base import checks as check
from atb_py.ops.base.enums import CommMode
from atb_py.ops.base.op import Op, wide
from atb_py.ops.base.param import Param, ParamError, unsupported
from atb_py.tiling.base.spec import FLOATS, DType, TensorSpec

_LIVE = (
    "a process group is a live connection between processes, so it cannot be saved or duplicated; "
    "leave hccl_comm as None, and set it afterwards"
)


def _refuse_description(value: object) -> object:
    if isinstance(value, str):
        raise ValueError(_LIVE)
    return value


# ATB's communicator is, here, a process group. None stands for the default one. JSON only describes a group.
Communicator = Annotated[
    Annotated[InstanceOf[dist.ProcessGroup], PlainSerializer(repr, str, when_used="json")] | None,
    BeforeValidator(_refuse_description),
    WithJsonSchema({"type": "null", "description": _LIVE}, mode="validation"),
]

_REDUCTIONS: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "sum": torch.add,
    "max": torch.maximum,
    "min": torch.minimum,
    "prod": torch.mul,
}

_BACKENDS = ("hccl", "lccl", "lcoc", "mc2", "nccl", "gloo")
_NUMBERS = (*FLOATS, DType.INT8, DType.INT16, DType.INT32, DType.INT64)


@dataclass(frozen=True)
class Ranks:
    """This process among its peers. Planning needs only the numbers; the group is held to them when a plan runs."""

    rank: int = 0
    size: int = 1
    group: dist.ProcessGroup | None = None

    @classmethod
    def of(cls, group: dist.ProcessGroup | None) -> Self:
        return cls(dist.get_rank(group), dist.get_world_size(group), group)

    @contextmanager
    def meeting(self) -> Iterator[None]:
        """Goes around each call to torch.distributed."""
        if not dist.is_initialized():
            raise AtbError("there is no process group; call torch.distributed.init_process_group first")
        actual = self.of(self.group)
        expect(actual == self, "rank and rank_size", f"the group's, {actual}", self)
        try:
            yield
        except RuntimeError as error:
            raise AtbError(f"rank {self} failed to exchange; a peer may have died or timed out: {error}") from error

    def __str__(self) -> str:
        return f"{self.rank} of {self.size}"

    def gather(self, x: torch.Tensor) -> torch.Tensor:
        """Every rank's `x`, stacked."""
        stacked = x.new_empty((self.size, *x.shape))
        with self.meeting():
            dist.all_gather(list(as_bytes(stacked).view(self.size, x.nbytes)), as_bytes(x), self.group)
        return stacked

    def exchange(self, x: torch.Tensor) -> torch.Tensor:
        """Cuts `x` into equal shares in row-major order, and swaps share i with rank i."""
        received = x.new_empty(x.shape)
        with self.meeting():
            dist.all_to_all_single(as_bytes(received), as_bytes(x), group=self.group)
        return received

    def exchange_unevenly(self, shares: Sequence[torch.Tensor], counts: Sequence[int]) -> list[torch.Tensor]:
        """Sends shares[i] to rank i, and gives the counts[i] elements that come from each, flat."""
        sent, size = torch.cat([share.flatten() for share in shares]), shares[0].element_size()
        received, sizes = sent.new_empty(sum(counts)), [share.nbytes for share in shares]
        with self.meeting():
            dist.all_to_all_single(as_bytes(received), as_bytes(sent), [n * size for n in counts], sizes, self.group)
        return list(received.split(list(counts)))


def as_bytes(x: torch.Tensor) -> torch.Tensor:
    """Every backend can move bytes, while each lacks some dtype. A view of a contiguous tensor, or else a copy."""
    return x.contiguous().as_strided((x.numel(),), (1,)).view(torch.uint8)


def combine(parts: torch.Tensor, reduction: str) -> torch.Tensor:
    """Reduces axis 0 in rank order, floats in fp32.

    A ring's order depends on where an element lies, so a row's bits would depend on the rest of the batch.
    """
    return reduce(_REDUCTIONS[reduction], (wide(parts) if parts.is_floating_point() else parts).unbind())


def check_reduction(field: str, reduction: str) -> str:
    expect(reduction in _REDUCTIONS, field, f"one of {', '.join(_REDUCTIONS)}", repr(reduction))
    return reduction


class CollectiveParam(Param):
    """Subclasses declare the fields themselves, as ATB orders them differently in each."""

    def __getstate__(self) -> object:
        self._refuse_group()
        return super().__getstate__()

    def __deepcopy__(self, memo: dict[int, Any] | None = None) -> Self:
        self._refuse_group()
        return super().__deepcopy__(memo)

    def _refuse_group(self) -> None:
        if dict(self)["hccl_comm"] is not None:
            raise ParamError(f"{type(self).__name__}: hccl_comm: {_LIVE}")

    def _ranks(self) -> Ranks:
        fields = dict(self)
        size, backend = fields["rank_size"], fields["backend"]
        expect(size > 0, "rank_size", "at least 1", size)
        for name in ("rank", "rank_root"):
            expect(0 <= fields[name] < size, name, f"a rank in [0, {size})", fields[name])
        expect(backend in _BACKENDS, "backend", f"one of {', '.join(_BACKENDS)}", repr(backend))
        if fields["comm_mode"] == CommMode.COMM_MULTI_THREAD:
            raise unsupported("comm_mode", fields["comm_mode"], because="torch.distributed's ranks are processes")
        if fields["rank_table_file"]:
            reason = "it describes an Ascend cluster; make the group with torch.distributed"
            raise unsupported("rank_table_file", fields["rank_table_file"], because=reason)
        return Ranks(fields["rank"], size, fields["hccl_comm"])


@dataclass(frozen=True)
class Collective(Op):
    """Every rank must run the same collectives in the same order, so the planner leaves them as they are."""

    inputs = ("x",)
    pure = False
    has_fixed_shares: ClassVar[bool] = False  # no count is read from a tensor

    ranks: Ranks

    @property
    def only_enqueues(self) -> bool:  # type: ignore[override]
        """gloo takes a device's tensors by way of the host."""
        return self.has_fixed_shares and dist.is_initialized() and dist.get_backend(self.ranks.group) != "gloo"

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        check.dtypes(_NUMBERS, x=x)
        return [TensorSpec(self.result_shape(x), x.dtype)]

    def result_shape(self, x: TensorSpec) -> Sequence[int]:
        return x.shape

    def share_of(self, x: TensorSpec, axis: int) -> int:
        check.min_rank("x", x, axis + 1)
        size = self.ranks.size
        expect(x.shape[axis] % size == 0, "x", f"an axis {axis} that rank_size, {size}, divides", x)
        return x.shape[axis] // size
