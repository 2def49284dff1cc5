"""What holds for the keys of a rope, whether the family is written here or traced."""

import reprlib
import warnings
from collections.abc import Mapping
from typing import Any

from atb_py.errors import expect
from atb_py.models.families.limits import IDLE_VALUES, refuse_unimplemented

# Tools write these for any type of rope, though only some types have a use for them.
_USUAL = {
    *("type", "rope_type", "rope_theta", "factor", "max_position_embeddings", "original_max_position_embeddings"),
    *("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate", "finetuned"),
}


def with_base_kept(raw: Mapping[str, Any]) -> Mapping[str, Any]:
    """Model cards say to paste a rope_scaling in. transformers then drops all of rope_parameters, even the base."""
    newer = raw.get("rope_parameters")
    if not raw.get("rope_scaling") or not isinstance(newer, Mapping):
        return raw
    names = (name for name in ("rope_theta", "partial_rotary_factor") if name in newer and raw.get(name) is None)
    return {**raw, **{name: newer[name] for name in names}}


def check_unread(keys: Mapping[str, Any]) -> None:
    """Refuses those that are known to change a rope, and names the strangers."""
    refuse_unimplemented(keys)
    factor = keys.get("factor")
    expect(factor in (None, 1), "the rope's factor", "a rope_type that scales, beside it", reprlib.repr(factor))
    for name in sorted(keys.keys() - _USUAL - IDLE_VALUES.keys()):
        warnings.warn(f"config.json: the rope's key {reprlib.repr(name)} is unknown, and changes nothing", stacklevel=2)
