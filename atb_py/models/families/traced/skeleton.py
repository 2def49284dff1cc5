"""transformers' model without its weights, with our attention, experts and other parts put in."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, PreTrainedModel
from transformers.integrations.moe import ExpertsInterface

from atb_py.errors import AtbError
from atb_py.models.families.traced import attention, experts, latent, older_attention, recurrent, ropes, text_rope
from atb_py.models.families.traced.config import model_class
from atb_py.models.families.traced.derived import Derived

# Each is shown every module. It may change one that it knows, and then names the further weights that it needs.
_PARTS: tuple[Callable[[Any], Mapping[str, Derived]], ...] = (
    experts.install,
    latent.install,
    older_attention.install,
    recurrent.install,
    text_rope.install,
)

_INTERFACE = "atb_py"
_MAX_BUFFER_BYTES = 1 << 30

AttentionInterface.register(_INTERFACE, attention.attention)
AttentionMaskInterface.register(_INTERFACE, attention.mask)
ExpertsInterface.register(_INTERFACE, experts.experts)


class Skeleton:
    def __init__(self, config: Any) -> None:
        self.model = model = bare_model(config)
        for module in model.modules():
            if isinstance(own := getattr(module, "config", None), PreTrainedConfig):
                own._attn_implementation = own._experts_implementation = _INTERFACE
            if isinstance(module, PreTrainedModel):
                vars(module)["warn_if_padding_and_no_attention_mask"] = lambda *_: None  # it would read the tokens
        self.saved: dict[str, torch.Tensor] = model.state_dict()  # what a checkpoint holds, on the meta device
        self.ropes = ropes.take_over(model)
        self.derived: dict[str, Derived] = {}
        for prefix, module in list(model.named_modules()):
            for name, derived in (item for install in _PARTS for item in install(module).items()):
                module.register_parameter(name, torch.nn.Parameter(torch.empty(derived.shape, device="meta")))
                self.derived[f"{prefix}.{name}"] = derived._replace(source=f"{prefix}.{derived.source}")
        self.weights: dict[str, torch.Tensor] = model.state_dict()


def bare_model(config: Any) -> Any:
    """Its weights are on the meta device. Its buffers that no checkpoint holds, such as a rope's, are real."""
    kind = model_class(config)
    own = config.get_text_config() if kind.config_class is type(config.get_text_config()) else config
    with torch.device("meta"), torch.inference_mode(False):
        model = kind._from_config(own, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager")
    saved = model.state_dict().keys()
    buffers = {name: buffer for name, buffer in model.named_buffers(remove_duplicate=False) if name not in saved}
    if sum(buffer.nbytes for buffer in buffers.values()) > _MAX_BUFFER_BYTES:
        raise AtbError(f"its tables would take more than {_MAX_BUFFER_BYTES} bytes")
    with torch.device("cpu"), torch.inference_mode(False):
        for name, buffer in buffers.items():
            owner, _, last = name.rpartition(".")
            blank = torch.full(buffer.shape, math.nan if buffer.is_floating_point() else 0, dtype=buffer.dtype)
            setattr(model.get_submodule(owner), last, blank)
        model.initialize_weights()  # as `from_pretrained` fills them
    for name in (name for name in buffers if model.get_buffer(name).isnan().any()):
        raise AtbError(f"transformers does not fill {name}")
    return model.eval().requires_grad_(False)
