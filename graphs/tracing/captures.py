"""The real tensors that a traced function uses. They become constants, unless the graph writes them."""

import gc
import weakref
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from itertools import combinations

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from atb_py.errors import AtbError, expect
from atb_py.graphs.ir.constants import Constant, Snapshots, Versions, memory_key, version_of
from atb_py.graphs.ir.graph import Graph, Node, Value
from atb_py.graphs.ir.overlaps import share_elements
from atb_py.graphs.ir.signature import check_tensor, spec_of
from atb_py.ops.base.op import Op
from atb_py.ops.movement.as_strided import Strided
from atb_py.ops.movement.copy import Copy
from atb_py.tiling.base.spec import TensorSpec


@dataclass(eq=False)
class _Memory:
    """One storage, and the tensors in it that the graph uses."""

    original: "weakref.ref[torch.UntypedStorage]"
    copy: torch.UntypedStorage | None  # of one that the function made, and that may not outlive it
    snapshots: Snapshots
    tensors: dict[Hashable, tuple[Value, torch.Tensor]] = field(default_factory=dict)
    written: bool = False


class Captures:
    def __init__(self, device: torch.device, snapshots: Snapshots) -> None:
        self.snapshots = snapshots  # those of the graph whose function is running, which may be nested
        self.constants: list[Constant] = []
        self.state: list[torch.Tensor] = []  # written, and so inputs of the graph
        self.layouts: dict[Value, TensorSpec] = {}
        self.originals = WeakTensorKeyDictionary()  # a set: the tensors whose values the graph keeps
        self._device = device
        self._by_storage = weakref.WeakKeyDictionary[torch.UntypedStorage, _Memory]()
        self._by_value: dict[Value, _Memory] = {}
        self._given: dict[Constant, Value] = {}
        self._made = weakref.WeakSet[torch.UntypedStorage]()
        self._reads = Versions()

    def value_of(self, tensor: torch.Tensor | Constant) -> Value:
        if isinstance(tensor, Constant):
            return self._given.setdefault(tensor, Value.of(tensor))
        check_tensor("a captured tensor", tensor)
        on_device = tensor.device == self._device or tensor.dim() == 0
        expect(on_device, "a captured tensor", f"device {self._device}", tensor.device)
        storage, key = tensor.untyped_storage(), memory_key(tensor)
        self._note_original(tensor)
        with torch._C._DisableTorchDispatch():
            if storage not in self._by_storage:
                copy = storage.clone() if storage in self._made else None
                self._by_storage[storage] = _Memory(weakref.ref(storage), copy, self.snapshots)
            memory = self._by_storage[storage]
            if key not in memory.tensors:
                value = Value(TensorSpec(tensor.shape, tensor.dtype))
                memory.tensors[key] = value, tensor if memory.copy is None else _moved(tensor, memory.copy)
                self._by_value[value], self.layouts[value] = memory, spec_of(tensor)
        return memory.tensors[key][0]

    def _note_original(self, tensor: torch.Tensor) -> None:
        """A view may not outlive the trace. Its base counts the writes to both."""
        self.originals[tensor if tensor._base is None else tensor._base] = None

    def note_write(self, root: Value) -> None:
        if root in self._by_value:
            self._by_value[root].written = True

    def note_eager(self, read: Iterable[torch.Tensor], made: Iterable[torch.Tensor] = ()) -> None:
        """`weight + 1` involves no traced tensor, so torch computes it there and then.

        The graph sees only the result, which is right for as long as `weight` does not change.
        """
        for tensor in read:
            if self.is_written(tensor):
                raise AtbError(_READ_ONCE)
            self._note_original(tensor)
            storage = tensor.untyped_storage()
            self._reads[storage] = max(version_of(tensor), self._reads.get(storage, 0))
        self._made.update(tensor.untyped_storage() for tensor in made)

    def is_written(self, tensor: torch.Tensor) -> bool:
        memory = self._by_storage.get(tensor.untyped_storage())
        return bool(memory and memory.written)

    def written_storages(self) -> list[torch.UntypedStorage]:
        return [storage for storage, memory in self._by_storage.items() if memory.written]

    def is_made(self, tensor: torch.Tensor) -> bool:
        """Whether the function made it, so that every call would find the same values in it."""
        return tensor.untyped_storage() in self._made

    def is_scratch(self, tensor: torch.Tensor) -> bool:
        """Whether the function made it and the graph has not met it, so that torch may write it there and then."""
        return self.is_made(tensor) and tensor.untyped_storage() not in self._by_storage

    def settle(self, graph: Graph) -> None:
        """Once the function has returned: makes each captured value a constant, an input or a temporary."""
        memories = list(dict.fromkeys(self._by_value.values()))
        if any(memory.written and memory.copy is not None and memory.original() is not None for memory in memories):
            gc.collect()  # it matters whether the function has kept them
        for storage, version in list(self._reads.items()):
            # One count for each storage, as a trace is compared with earlier ones and not with itself.
            captured = self._by_storage[storage].tensors.values() if storage in self._by_storage else ()
            if storage not in self._made:
                self.snapshots.note_read(storage, max([version, *(version_of(tensor) for _, tensor in captured)]))
        for tensor in list(filter(self.is_written, self.originals)):
            del self.originals[tensor]
        for memory in memories:
            if not memory.written:
                self._as_constants(memory)
            elif (original := memory.original()) is None:
                self._as_temporary(graph, memory)
            else:
                self._as_state(graph, memory, original)

    def _as_constants(self, memory: _Memory) -> None:
        for value, tensor in memory.tensors.values():
            value.constant = memory.snapshots.of(tensor)
            self.constants.append(value.constant)

    def _as_temporary(self, graph: Graph, memory: _Memory) -> None:
        """Each call starts from the values that the function gave it."""
        whole = _whole(memory)
        start = Value.of(Constant(spec_of(whole), whole.detach))
        _make_views(graph, memory, _prepend(graph, Copy(), start))

    def _as_state(self, graph: Graph, memory: _Memory, storage: torch.UntypedStorage) -> None:
        if storage in self._reads:
            raise AtbError(_READ_ONCE)
        inputs = list(memory.tensors.values())
        if any(_overlap(a, b) for (_, a), (_, b) in combinations(inputs, 2)):
            whole = _whole(memory)
            inputs = [(Value(spec_of(whole)), whole)]
            _make_views(graph, memory, inputs[0][0])
        graph.inputs += [value for value, _ in inputs]
        self.state += [tensor if memory.copy is None else _moved(tensor, storage) for _, tensor in inputs]


_READ_ONCE = (
    "a captured tensor that the graph writes is also read by a step without traced inputs, "
    "which would run only once; pass it as an argument"
)


def _moved(tensor: torch.Tensor, storage: torch.UntypedStorage) -> torch.Tensor:
    """The same view of another storage."""
    view = tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    view = torch._neg_view(view) if tensor.is_neg() else view
    return view.conj() if tensor.is_conj() else view


def _overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    return share_elements(spec_of(a), spec_of(b), b.data_ptr() - a.data_ptr())


def _whole(memory: _Memory) -> torch.Tensor:
    first, *others = (tensor for _, tensor in memory.tensors.values())
    plain = all(x.dtype == first.dtype and not x.is_conj() and not x.is_neg() for x in (first, *others))
    expect(plain, "a captured tensor that the graph writes", "plain views of one dtype", "others")
    return first.detach().as_strided([first.untyped_storage().nbytes() // first.itemsize], [1], 0)


def _make_views(graph: Graph, memory: _Memory, whole: Value) -> None:
    for value, tensor in memory.tensors.values():
        op = Strided(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))
        graph.redirect(value, _prepend(graph, op, whole))


def _prepend(graph: Graph, op: Op, x: Value) -> Value:
    node = Node(op, [x], "a captured tensor")
    node.rank = -1
    graph.add(node)
    return node.outputs[0]
