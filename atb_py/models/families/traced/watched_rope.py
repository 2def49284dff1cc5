"""Finds the keys of a rope that a family never reads. transformers would run another model without a word."""

import reprlib
from typing import Any, Self

from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from atb_py.errors import expect
from atb_py.models.families.rope_keys import check_unread


class _Watched(dict[str, Any]):
    def __init__(self, *items: Any) -> None:
        super().__init__(*items)
        self.read = set[str]()

    @property
    def is_used(self) -> bool:
        return "rope_theta" in self.read

    def __getitem__(self, key: str) -> Any:
        self.read.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self.read.add(key)
        return super().get(key, default)

    def __deepcopy__(self, _memo: object) -> Self:
        """A model may copy its config."""
        return self


class WatchedRope:
    """Made before the model is built, and checked once it has run."""

    def __init__(self, config: Any) -> None:
        given = getattr(config, "rope_parameters", None) or {}
        self._for_layers = {kind: _Watched(rope) for kind, rope in given.items() if isinstance(rope, dict)}
        self._whole = _Watched(given | self._for_layers)
        self._declared = set(getattr(type(config), "ignore_keys_at_rope_validation", None) or ())
        if given:
            config.rope_parameters = self._whole

    def check_types(self) -> None:
        """For a model that could not be built, where transformers tells only of a missing key."""
        known = ("default", *ROPE_INIT_FUNCTIONS)
        for rope in (self._whole, *self._for_layers.values()):
            kind = rope.get("rope_type", "default")
            expect(kind in known, "rope_type", f"one of {', '.join(known)}", reprlib.repr(kind))

    def check_keys(self) -> None:
        """Where there is a rope for each kind of layer, a model need not have every kind."""
        used = [rope for rope in self._for_layers.values() if rope.is_used]
        idle = self._declared | (self._for_layers.keys() if used else set())
        for rope in (self._whole, *used) if used or self._whole.is_used else ():
            check_unread({key: x for key, x in rope.items() if key not in rope.read | idle and x is not None})
