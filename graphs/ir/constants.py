"""Weights: read lazily, rearranged by the planner, and then held once, in the form that the kernels read."""

import itertools
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial

import torch

from atb_py.errors import AtbError
from atb_py.kernels.backend import Backend
from atb_py.kernels.coded import Coded, Coding
from atb_py.kernels.schedule import ALIGNMENT, TORCH_DTYPES, tensor_at
from atb_py.tiling.base.platform import round_up
from atb_py.tiling.base.spec import TensorSpec

# Gives source number i back, exactly, from a constant derived from it.
Undo = Callable[[torch.Tensor, int], torch.Tensor]
Reordering = Callable[[torch.Tensor], torch.Tensor]

_serials = itertools.count()


class Constant:
    coding: Coding | None = None
    least_bits = 0  # that quantizing may leave it
    opaque = False  # it is held as it is made, in memory of its own

    def __init__(self, spec: TensorSpec, load: Callable[[], torch.Tensor]) -> None:
        self.spec = spec.dense()
        self.held: torch.Tensor | None = None
        self.serial = next(_serials)
        self._load = load
        self._borrowed = False  # `_load` gives the user's own tensor, which may change
        self._derived: dict[Hashable, Constant] = {}
        self._sources: Sequence[Constant] = ()
        self._undo: Undo | None = None

    def read(self) -> torch.Tensor:
        return self._load()

    def _read_from(self, load: Callable[[], torch.Tensor]) -> None:
        """Lets go of the old data, and lets the sources, too, read theirs back from here."""
        self._load, self._borrowed = load, False
        sources, self._sources = self._sources, ()
        for i, source in enumerate(sources):
            if self._undo and source.held is None:
                source._read_from(partial(_undone, self._undo, load, i))

    def hold(self, place: torch.Tensor | None) -> int:
        """Gives the bytes that it took. A vector may turn out shorter than its spec."""
        values = self.read()
        self.held = held = (
            values if place is None else (place[: len(values)] if place.dim() == 1 else place).copy_(values)
        )
        self._read_from(lambda: held)
        return held.nbytes


class CodedConstant(Constant):
    """A quantized weight. Products take its codes as they are, and any other reader gets its values."""

    coding: Coding

    def __init__(self, spec: TensorSpec, coding: Coding, load: Callable[[], Coded]) -> None:
        super().__init__(spec, lambda: load().dequantized(TORCH_DTYPES[spec.dtype]))
        self.coding, self.stored = coding, load


def _undone(undo: Undo, load: Callable[[], torch.Tensor], index: int) -> torch.Tensor:
    return undo(load(), index)


def derive(
    key: Hashable,
    sources: Sequence[Constant],
    spec: TensorSpec,
    compute: Callable[..., torch.Tensor],
    undo: Undo | None = None,
) -> Constant:
    """The constant compute(*sources), shared by every plan that asks for the same key of the same sources."""
    key = (key, *(source.serial for source in sources))
    cache = sources[0]._derived if sources else {}
    if key not in cache:
        constant = cache[key] = Constant(spec, lambda: compute(*(source.read() for source in sources)))
        constant._sources, constant._undo = sources, undo
    return cache[key]


def derive_from_codes(
    key: Hashable, source: CodedConstant, spec: TensorSpec, compute: Callable[[Coded], torch.Tensor]
) -> Constant:
    return source._derived.setdefault(key, Constant(spec, lambda: compute(source.stored())))


def stack_codes(sources: Sequence[CodedConstant], spec: TensorSpec) -> Constant:
    """Of one coding. Like `derive`, it gives every plan the same constant."""
    stacked = CodedConstant(spec, sources[0].coding, lambda: Coded.cat([source.stored() for source in sources]))
    return sources[0]._derived.setdefault(("stack", *(source.serial for source in sources)), stacked)


def reorder_rows(key: Hashable, source: Constant, change: Reordering, undo: Reordering) -> Constant:
    """Codes stay codes, and so `change` must leave their last axis alone."""
    if not isinstance(source, CodedConstant):
        return derive(key, [source], source.spec, change, lambda changed, _: undo(changed))
    coded = CodedConstant(source.spec, source.coding, lambda: source.stored().map_rows(change))
    return source._derived.setdefault(key, coded)


def hold_all(constants: Iterable[Constant], backend: Backend) -> None:
    """Puts the constants on the device, one after another in one allocation, as a plan streams through them."""
    waiting = [constant for constant in constants if constant.held is None]
    for constant in (constant for constant in waiting if constant.opaque):
        constant.hold(None)
    waiting = [constant for constant in waiting if not constant.opaque]
    # Room that is left over at the end is never touched, and so takes no memory.
    memory, offset = backend.empty((sum(round_up(c.spec.nbytes, ALIGNMENT) for c in waiting),), torch.uint8), 0
    for constant in waiting:
        offset += round_up(constant.hold(tensor_at(memory, offset, constant.spec)), ALIGNMENT)


def memory_key(tensor: torch.Tensor) -> Hashable:
    """Equal for tensors of one storage that show the same values."""
    return (tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg())


Versions = weakref.WeakKeyDictionary[torch.UntypedStorage, int]


def version_of(tensor: torch.Tensor) -> int:
    """How often torch has seen it written. It does not count for inference tensors."""
    return 0 if tensor.is_inference() else int(tensor._version)


class Snapshots:
    """The tensors that one graph has captured. Tracing it again, for another signature, finds the same values."""

    def __init__(self) -> None:
        self._by_storage = weakref.WeakKeyDictionary[torch.UntypedStorage, dict[Hashable, Constant]]()
        self._versions = Versions()

    def note_read(self, storage: torch.UntypedStorage, version: int) -> None:
        """A new plan must not take newer values than the old plans have."""
        if version > self._versions.setdefault(storage, version):
            raise AtbError(
                "a captured tensor has changed since the graph's first call, and this call would need its old values; "
                "make the graph again, or pass the tensor as an argument"
            )

    def of(self, tensor: torch.Tensor) -> Constant:
        known = self._by_storage.setdefault(tensor.untyped_storage(), {})
        if (key := memory_key(tensor)) not in known:
            self.note_read(tensor.untyped_storage(), version_of(tensor))
            known[key] = Constant(TensorSpec(tensor.shape, tensor.dtype), tensor.detach)
            known[key]._borrowed = True
        return known[key]


def settle(constants: Iterable[Constant]) -> None:
    """Copies the captured tensors that planning has not copied already, in some form."""
    for constant in constants:
        if constant._borrowed:
            constant._read_from(constant.read().clone().detach)
