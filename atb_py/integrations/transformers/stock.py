"""Whether a model is just what transformers makes of its config, so that config and weights say what it computes."""

import copy
from typing import Any

import torch

from atb_py.errors import AtbError, expect
from atb_py.integrations.graphed import is_intercepted
from atb_py.models.families.choosing import WRITTEN
from atb_py.models.families.traced.skeleton import bare_model

_SETTINGS = (bool, int, float, str)
_FREE = ("training", "gradient_checkpointing", "max_seq_len_cached")


def check_stock(model: Any) -> None:
    try:
        bare = bare_model(copy.deepcopy(model.config))
    except Exception as error:  # such as a config of the user's own class
        raise AtbError(f"model: transformers makes no causal language model of its config: {error}") from error
    expect(type(model).forward is type(bare).forward, "model", f"a {type(bare).__name__}", type(model).__name__)
    theirs = dict(list(model.named_modules())[1:])
    for name, made in list(bare.named_modules())[1:]:
        module = theirs.pop(name, None)
        expect(type(module) is type(made), name, "the module that transformers made", type(module).__name__)
        _check_module(name, module, made)
    # These families leave out the layers beyond their config's count, as we do.
    for name in () if model.config.model_type in WRITTEN else theirs:
        raise AtbError(f"{name}: transformers made no such module")


def _check_module(name: str, module: Any, made: torch.nn.Module) -> None:
    expect(not is_intercepted(module), name, "a module without hooks", "a hook, or a forward of its own")
    for key, value in vars(made).items():
        if isinstance(value, _SETTINGS) and not key.startswith("_") and key not in _FREE:
            given = getattr(module, key, None)
            expect(given == value, f"{name}.{key}", f"{value!r}, as the config has it", repr(given))
    for key, buffer in made.named_buffers(recurse=False):
        same = buffer.is_meta or _is_rounded(getattr(module, key), buffer)
        expect(same, f"{name}.{key}", "the values that the config gives", "others")


def _is_rounded(given: torch.Tensor, exact: torch.Tensor) -> bool:
    """A model that was cast to 16 bits has rounded its frequencies, which is no reason to refuse it."""
    roundings = (exact.to(dtype).float() for dtype in (torch.float32, torch.float16, torch.bfloat16))
    values = given.float().cpu()
    return given.shape == exact.shape and any(torch.allclose(values, x, rtol=1e-5, atol=0) for x in roundings)
