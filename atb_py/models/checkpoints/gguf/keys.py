"""The metadata under an architecture's name. A key that nothing has read might change the model, and is refused."""

import math
import reprlib
from collections.abc import Mapping
from typing import Any, TypeVar

from atb_py.errors import AtbError, expect
from atb_py.models.families.limits import MAX_LENGTH

T = TypeVar("T")

# The values with which a key changes nothing, in an architecture that does not read it.
_IDLE_VALUES: dict[str, tuple[object, ...]] = {
    "attention.causal": (True,),
    "attention.sliding_window": (0,),
    "expert_count": (0,),
    "expert_gating_func": (1,),  # softmax
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_shared_count": (0,),
    "expert_shared_feed_forward_length": (0,),
    "expert_used_count": (0,),
    "expert_weights_norm": (True,),
    "expert_weights_scale": (0, 1),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.yarn_ext_factor": (1,),
    "tensor_data_layout": ("Meta AI original pth",),
}
_IDLE = ("vocab_size", "pooling_type", "rope.scaling.finetuned")


class Keys:
    """As in llama.cpp, a number of 0 is one that is left out. Without a default, that is refused."""

    def __init__(self, metadata: Mapping[str, Any], architecture: str) -> None:
        self._prefix = prefix = f"{architecture}."
        self._given = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
        self._read = set(_IDLE)

    def expect(self, holds: object, key: str, expected: object) -> None:
        expect(holds, self._prefix + key, expected, reprlib.repr(self._given[key]) if key in self._given else "none")

    def ignore(self, *keys: str) -> None:
        self._read.update(keys)

    def _value(self, key: str) -> Any:
        self._read.add(key)
        return self._given.get(key)

    def number(self, key: str, default: float | None = None) -> float:
        value = self._value(key)
        if isinstance(value, list):
            self.expect(len(set(value)) == 1, key, "one number for all layers")
            value = value[0]
        if value in (None, 0) and default is not None:
            return default
        self.expect(type(value) in (int, float) and 0 < value < math.inf, key, "a number above 0")
        number: float = value
        return number

    def count(self, key: str, default: int | None = None, most: int = MAX_LENGTH) -> int:
        count = self.number(key, default)
        self.expect(isinstance(count, int) and count <= most, key, f"an integer of at most {most}")
        return int(count)

    def each(self, key: str, layers: int) -> list[int] | None:
        """The counts or flags of the first layers, if the key has one for each."""
        if not isinstance(values := self._value(key), list):
            return None
        valid = len(values) >= layers and all(isinstance(value, int) for value in values)
        self.expect(valid, key, f"an integer for each of {layers} layers")
        return values[:layers]

    def choice(self, key: str, *choices: T) -> T:
        """The first is the default."""
        value = self._value(key)
        self.expect(value is None or value in choices, key, " or ".join(map(str, choices)))
        return choices[0 if value is None else choices.index(value)]

    def refuse_unread(self) -> None:
        for key, value in self._given.items():
            if key not in self._read and value not in _IDLE_VALUES.get(key, ()):
                raise AtbError(f"{(self._prefix + key)[:100]!r}: {reprlib.repr(value)} is not supported")
