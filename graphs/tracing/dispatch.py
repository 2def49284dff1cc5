"""Meets each torch operator that a traced function calls, and decides how the graph gets it.

In order of preference: a row of the table, torch's own decomposition into operators that have rows, or a torch step.
An operator that meets nothing traced runs there and then.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch._C import DispatchKey
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _pop_mode_temporarily, _push_mode

from atb_py.errors import AtbError
from atb_py.graphs.ir.sizes import Size
from atb_py.graphs.ir.symbol_node import unwrapped
from atb_py.graphs.tracing import in_place, scalar_index, schemas, torch_step
from atb_py.graphs.tracing.schemas import leaves, map_leaves, mapped
from atb_py.graphs.tracing.table import ROWS, Declined, decomposition_of
from atb_py.graphs.tracing.traced import Traced, record, value_of
from atb_py.graphs.tracing.tracer import Tracer, current_tracer
from atb_py.ops.movement.copy import Copy

# Reads of a tensor that pass by torch's dispatcher. Our own kernels read through data_ptr.
_RAW_READS = frozenset({"tolist", "numpy", "data_ptr", "__array__"})
_INDEXING: dict[str, Any] = {"__getitem__": scalar_index.get_item, "__setitem__": scalar_index.set_item}
# How torch refuses an operator's arguments.
_REFUSALS = (RuntimeError, IndexError, ValueError, TypeError, AssertionError, ZeroDivisionError)
# Their results are contiguous, or of a layout that we do not know, whatever that of their operands.
_PRODUCTS = frozenset({"linear", "matmul", "mm", "addmm", "bmm"})
_OWN_LAYOUTS = frozenset({"scaled_dot_product_attention", "index"})


@contextmanager
def tracing(tracer: Tracer) -> Iterator[None]:
    token = current_tracer.set(tracer)
    try:
        with torch.no_grad(), _Functions(tracer), _active(_Operators(tracer)):
            yield
    finally:
        current_tracer.reset(token)


@contextmanager
def paused() -> Iterator[None]:
    """For code within a traced function that is to run as it would outside."""
    mine = isinstance(torch.utils._python_dispatch._get_current_dispatch_mode(), _Operators)
    with _pop_mode_temporarily() if mine else nullcontext(), torch._C.DisableTorchFunction():
        yield


@contextmanager
def _active(mode: TorchDispatchMode) -> Iterator[None]:
    """Unlike `with mode`, this sets no flag that other threads would see."""
    _push_mode(mode)
    try:
        yield
    finally:
        _pop_mode()


class _Functions(TorchFunctionMode):
    def __init__(self, tracer: Tracer) -> None:
        self._captures = tracer.captures

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := getattr(function, "__name__", "")) in _RAW_READS:
            self._captures.note_eager(_real(args[:1]))
        if name in _INDEXING and scalar_index.has_scalars(args[1]):
            function = _INDEXING[name]
        # Below autograd, `linear` and its like arrive whole. Autocast has to see their parts.
        with nullcontext() if torch._C._is_any_autocast_enabled() else torch._C._AutoDispatchBelowAutograd():
            return function(*args, **(kwargs or {}))


class _Operators(TorchDispatchMode):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._tracer, self._captures = tracer, tracer.captures
        self._trying: list[OpOverload] = []  # decompositions under way, which count only if they need no torch step

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Or the first operator would import Dynamo, which takes seconds."""
        return False

    def __torch_dispatch__(self, op: OpOverload, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_leaves(unwrapped, args, kwargs or {})
        if self._is_eager(op, args, kwargs):
            return self._run(op, *map_leaves(lambda x: int(x) if isinstance(x, Size) else x, args, kwargs))
        with _active(self):
            if schemas.is_view(op) and schemas.is_composite(op) and not _is_symbolic(leaves(args, kwargs)):
                return op.decompose(*args, **kwargs)  # a real view of written memory stays real
            try:
                return self._trace(op, args, kwargs)
            except _REFUSALS as error:
                if isinstance(error, AtbError) or not torch_step.raised_by_torch(error):
                    raise
                raise AtbError(f"torch's {schemas.name_of(op)}: {error}") from error

    def _is_eager(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        given = leaves(args, kwargs)
        if schemas.is_random(op, args, kwargs) or any(type(x) is Traced for x in given):
            return False
        if any(isinstance(x, Size) for x in given):
            places = [*(x.device for x in _real(given)), *filter(None, [kwargs.get("device")])]
            return any(place.type != self._tracer.device.type for place in places)
        if schemas.changes_layout(op) or (schemas.is_view(op) and not schemas.is_composite(op)):
            return True
        targets = _real(schemas.written(op, args, kwargs))
        return all(map(self._captures.is_scratch, targets)) and not any(map(self._captures.is_written, _real(given)))

    def _run(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        # A view that `reshape` and its like take must share its base's count of writes.
        with torch._C._SetExcludeDispatchKeyGuard(DispatchKey.ADInplaceOrView, not schemas.is_composite(op)):
            result = op(*args, **kwargs)
        given, results = _real(leaves(args, kwargs)), _real(leaves([result]))
        old, shown = ({x.untyped_storage() for x in group} for group in (given, results))
        fresh = op.overloadpacket in (torch.ops.aten.lift_fresh, torch.ops.aten.set_)
        read = [x for x in _real(schemas.read(op, args, kwargs)) if x.untyped_storage() not in shown]
        self._captures.note_eager(read, [x for x in results if fresh or x.untyped_storage() not in old])
        return result

    def _trace(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        targets = schemas.written(op, args, kwargs)
        args, kwargs = map_leaves(self._lifted, args, kwargs)
        if not targets:
            return self._function(op, args, kwargs)
        result = self._write(op, args, kwargs)
        # The caller's own tensor goes back to it, and not its stand-in.
        own = {id(x): target for x, target in zip(schemas.written(op, args, kwargs), targets, strict=True)}
        return mapped(lambda x: own.get(id(x), x), result)

    def _lifted(self, x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return x
        value = value_of(self._tracer, x)
        if isinstance(x, Traced):
            return x
        lifted = Traced(self._tracer, value)
        lifted.source = None if self._captures.is_written(x) else x
        return lifted

    def _function(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """An operator that writes nothing."""
        result, refusal = self._natively(op, args, kwargs)
        if result is not NotImplemented:
            return result
        try:
            return self._by_torch(op, args, kwargs)
        except _REFUSALS:
            if refusal and not self._trying:  # torch will not have it either, and our message names the node
                raise refusal from None
            raise

    def _write(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if op in ROWS:
            return ROWS[op](*args, **kwargs)
        if twin := schemas.functional_twin(op, args, kwargs):
            result, _ = self._natively(twin, args, kwargs)
            if schemas.changes_layout(op) and result is not NotImplemented:
                return in_place.restride(args[0], result)
            if result is not NotImplemented:
                return in_place.assign(args[0], result)
        if schemas.changes_layout(op):
            raise AtbError(f"torch's {schemas.name_of(op)} changes a layout in place, and cannot be traced")
        return self._by_torch(op, args, kwargs)

    def _natively(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, AtbError | None]:
        """The result, or NotImplemented and perhaps why an op refused."""
        refusal = None
        if op in ROWS:
            try:
                return self._attempt(op, ROWS[op], args, kwargs), None
            except Declined:
                pass
            except AtbError as error:
                refusal = error
        if (decomposition := decomposition_of(op)) and op not in self._trying:
            self._trying.append(op)
            try:
                return self._attempt(op, decomposition, args, kwargs), None
            except (*_REFUSALS, AttributeError):  # the last from code that expects torch's own symbols
                pass
            finally:
                self._trying.pop()
        return NotImplemented, refusal

    def _attempt(self, op: OpOverload, way: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with self._tracer.undone_on_error():
            result = way(*args, **kwargs)
            if result is NotImplemented:
                raise Declined
        if schemas.is_view(op):
            return mapped(lambda x: Traced(x.tracer, x.value) if type(x) is Traced else x, result)
        given = [x.value for x in leaves(args, kwargs) if type(x) is Traced]
        return mapped(lambda x: self._fresh(op, x, given, kwargs.get("memory_format")), result)

    def _fresh(self, op: OpOverload, x: Any, given: list[Any], memory_format: Any) -> Any:
        """A result in memory of its own, as torch's is. Copies that no write makes necessary are dropped later."""
        if not isinstance(x, torch.Tensor):
            return x
        value = value_of(self._tracer, x)
        if value in given or value.root is not value or not value.producer:
            [x] = record(Copy(), x)
        name = schemas.name_of(op)
        dense = name in _PRODUCTS or memory_format == torch.contiguous_format
        unknown = name in _OWN_LAYOUTS or memory_format not in (None, torch.preserve_format)
        self._tracer.aliases.sources[x.value] = () if dense else None if unknown else given
        return x

    def _by_torch(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if schemas.is_composite(op):
            try:
                with self._tracer.undone_on_error():
                    return op.decompose(*args, **kwargs)
            except _REFUSALS:
                # With plain sizes it may yet decompose, so the function is first traced again with those.
                if self._trying or _has_symbols(leaves(args, kwargs)):
                    raise
        if self._trying:
            raise Declined
        with paused():
            return torch_step.record_step(op, args, kwargs)


def _real(values: Sequence[Any]) -> list[torch.Tensor]:
    return [x for x in values if isinstance(x, torch.Tensor) and type(x) is not Traced and x.layout == torch.strided]


def _is_symbolic(values: Sequence[Any]) -> bool:
    return any(isinstance(x, Traced | Size) for x in values)


def _has_symbols(values: Sequence[Any]) -> bool:
    return any(isinstance(n, Size) for x in values for n in (x.value.shape if isinstance(x, Traced) else [x]))
