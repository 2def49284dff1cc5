"""A Backend answers every question about one device, so that nothing above it compares a device's name."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch

from atb_py.kernels.coded import Coding
from atb_py.kernels.lowering import Lowering
from atb_py.kernels.packing import Packing, Wishes
from atb_py.kernels.schedule import Address, Executable, Schedule, Step
from atb_py.tiling.base.platform import Platform
from atb_py.tiling.base.spec import DType, Shape, TensorSpec
from atb_py.tiling.base.struct import Tiling


class Backend(ABC):
    device: torch.device
    own_products: bool  # they are kernels of ours, with an epilogue; if not, they are a library's
    knows_every_mode: bool  # a kernel that exists takes any launch, so that `supports` need not be asked ahead
    replays: bool  # `capture` makes device graphs, which repay keeping the shapes fixed
    counts_free_memory: bool  # `memory_size` falls by what is allocated; if not, it is the process's limit
    collectives: str  # torch.distributed's name for the library that exchanges its tensors
    reduces_in_order: bool  # sums over ranks go in rank order, which keeps a row's bits apart from its batch

    @property
    def description(self) -> str:
        return str(self.device)

    # What it can run.

    @abstractmethod
    def has_kernel(self, name: str) -> bool: ...

    @abstractmethod
    def supports(self, tiling: Tiling) -> bool:
        """Whether the kernel knows this launch's mode and dtypes."""

    @abstractmethod
    def expand(self, tiling: Tiling, emit: Lowering) -> bool:
        """Emits other launches in place of this one, if that is how the device runs it."""

    @abstractmethod
    def packing(self, weight: TensorSpec, x: DType, wishes: Wishes, *, gated: bool) -> Packing | None:
        """How to hold a constant [rows, depth] or [experts, rows, depth]. None leaves it as it is."""

    @abstractmethod
    def coded_packing(self, weight: TensorSpec, coding: Coding, x: DType, *, gated: bool) -> Packing | None:
        """The same for a quantized constant, whose codes are kept. With None it is widened."""

    @abstractmethod
    def activation_dtype(self, weights: torch.dtype) -> torch.dtype:
        """What a model's activations are best kept in."""

    def latent_widths(self, width: int, dtype: torch.dtype) -> tuple[int, ...]:
        """Those of the caches that a model's latent is best cut into."""
        return (width,)

    # How a plan is launched.

    @abstractmethod
    def platform(self) -> Platform: ...

    @abstractmethod
    def tile(self, tiling: Tiling, platform: Platform) -> Tiling: ...

    @abstractmethod
    def prepare(self, schedule: Schedule) -> Executable: ...

    @abstractmethod
    def capture(self, schedule: Schedule, run: Callable[[], object]) -> Callable[[], object]:
        """The cheapest way to repeat `run`, a call of this schedule on fixed tensors that has been made once."""

    def launch_once(self, tiling: Tiling, platform: Platform | None = None, /, **tensors: torch.Tensor) -> None:
        """Runs one launch outside any plan, on tensors named as the tiling names them."""
        platform, numbers = platform or self.platform(), {name: i + 1 for i, name in enumerate(tensors)}
        step = Step(0, tuple(numbers.get(operand.name, 0) for operand in tiling.operands()), tiling.kernel, False)
        addresses = [Address(buffer, 0) for buffer in range(-1, len(tensors))]
        schedule = Schedule(platform, [self.tile(tiling, platform)], [step], [], addresses, len(tensors), 0, [])
        self.prepare(schedule).run(list(tensors.values()), None)

    # The device itself.

    @abstractmethod
    def empty(self, shape: Shape, dtype: torch.dtype) -> torch.Tensor: ...

    @abstractmethod
    def sampler(self, ranges: Sequence[tuple[torch.Tensor, int]]) -> Callable[[], object]:
        """A function that reads a little from each range: so many bytes, from the start of a tensor."""

    @abstractmethod
    def memory_size(self) -> int:
        """The bytes that a new allocation could take at most."""

    @abstractmethod
    def claim(self, local_rank: int) -> None:
        """Gives this process the device of its rank, where a host has several of this kind."""

    @abstractmethod
    def hardware(self) -> str:
        """The maker's name for it."""
