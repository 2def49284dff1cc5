"""One call of transformers' model while it is traced: where its layers find the step, and their memory."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from torch import Tensor

from atb_py.errors import AtbError
from atb_py.models.families.step import LayerSpec, Step

current_run: "ContextVar[Run]" = ContextVar("current_run")


class Run:
    def __init__(self, step: Step, memory: Callable[[LayerSpec], Sequence[Tensor]] | None = None) -> None:
        """`memory` makes a layer's tensors up, for the rehearsal that finds out what the layers keep."""
        self.step, self._memory = step, memory
        self.cache = Cache()
        self.specs: list[LayerSpec] = []
        self.projections: dict[str, None] = {}  # the names of those that were called

    def keep(self, spec: LayerSpec) -> Sequence[Tensor]:
        """Declares what the next layer keeps, and gives that memory."""
        self.specs.append(spec)
        return self._memory(spec) if self._memory else self.step.kv[len(self.specs) - 1]


class Entry:
    """What a layer gave to the cache, and where attention then put it."""

    def __init__(self, key: Tensor, value: Tensor) -> None:
        self.key, self.value = key, value
        self.stored: Sequence[Tensor] = ()
        self.window: int | None = None


class Cache:
    """Stands in for transformers' cache. It hands K and V straight back, and attention knows them by that."""

    is_compileable = False
    is_sliding = ()

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.length, self.was_measured = 0, False

    def update(self, key: Tensor, value: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self.entries.append(Entry(key, value))
        return key, value

    def entry_of(self, key: Tensor, value: Tensor) -> Entry:
        for entry in reversed(self.entries):
            if entry.key is key and entry.value is value:
                return entry
        raise AtbError("its attention reads other keys and values than its cache holds")

    def get_seq_length(self, *_: Any, **__: Any) -> int:
        """No one number is right for all rows, so the rehearsal checks that nothing comes of it."""
        self.was_measured = True
        return self.length

    def get_query_offset(self, *_: Any) -> int:
        return 0

    def get_mask_sizes(self, *_: Any) -> tuple[int, int]:
        return 1, 0

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"it keeps a state between steps for which there is no kernel (cache.{name})")
