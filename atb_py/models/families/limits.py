"""What is refused in the config of any family."""

import reprlib
from collections.abc import Mapping
from typing import Any

from atb_py.errors import AtbError

# Far above any real model, and low enough that nothing is slow to refuse.
MAX_COUNT, MAX_WIDTH, MAX_LENGTH = 4096, 1 << 24, 1 << 31

# Keys that change what a model computes, and the values of them that change nothing. In a family that has no such
# key, another value was meant for a model's own code, and to ignore it would be to run another model.
IDLE_VALUES: dict[str, tuple[object, ...]] = {
    "quantization": (),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "dual_chunk_attention_config": (),
    "per_layer_config": ({},),
    "use_mrope": (False,),
    "mrope_section": (),
    "llama_4_scaling_beta": (),
    "moe_layer_freq": (1,),
    "full_attention": (),  # a rope of its own for each kind of layer
    "sliding_attention": (),
}


def binding_window(raw: Mapping[str, Any], context_length: int) -> object:
    """In a family that has no window, transformers' cache would heed this one, and its mask would not."""
    window = raw.get("sliding_window") if raw.get("use_sliding_window", True) else None
    return None if isinstance(window, int) and not 0 < window < context_length else window


def refuse_unimplemented(raw: Mapping[str, Any]) -> None:
    for name, values in IDLE_VALUES.items():
        if raw.get(name) is not None and raw[name] not in values:
            shown = "a checkpoint quantized by MLX" if name == "quantization" else reprlib.repr(raw[name])
            raise AtbError(f"{name}: {shown} is not supported")
