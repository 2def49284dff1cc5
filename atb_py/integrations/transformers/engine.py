"""A model's weights as a planned step, and what it takes to be sure that they are still the model's."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers

from atb_py.errors import AtbError, expect
from atb_py.graphs.function_graph import FunctionGraph
from atb_py.graphs.passes import Options
from atb_py.graphs.running.stamps import ModuleStamp
from atb_py.integrations.graphed import is_intercepted
from atb_py.integrations.transformers.cache import PADDING, Pages
from atb_py.kernels.devices import backend_for
from atb_py.models.decoder import VARYING, Batch, Decoder
from atb_py.models.families.choosing import WRITTEN
from atb_py.models.families.written.config import ModelConfig
from atb_py.ops.movement.gather import gather
from atb_py.tiling.base.platform import power_of_two

_FAMILIES = {"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2", "qwen3": "Qwen3"}
_PARTS = ("Model", "DecoderLayer", "Attention", "MLP", "RMSNorm", "RotaryEmbedding")
_TORCH_PARTS = (torch.nn.Linear, torch.nn.Embedding, torch.nn.ModuleList, torch.nn.SiLU)
_MIN_TABLE_WIDTH = 64

_VARYING = {**VARYING, "memory": {2: "pages"}, "wanted": {0: "rows of logits"}}


class Watch:
    """The state of a model, as far as it decides what the model computes."""

    def __init__(self, model: Any) -> None:
        self._config, self._fields = model.config, copy.deepcopy(vars(model.config))
        self._stamp = ModuleStamp(model)

    def holds(self) -> bool:
        return vars(self._config) == self._fields and self._stamp.holds()


class Engine:
    def __init__(self, model: Any) -> None:
        """Refuses a model that computes anything but what its config and weights say."""
        _check_modules(model)
        weights = model.state_dict()
        self.device, self.dtype = model.device, model.dtype
        for name, weight in weights.items():
            same = weight.device == self.device and weight.dtype == self.dtype and type(weight) is torch.Tensor
            expect(same, name, f"a plain {self.dtype} tensor on {self.device}", f"{weight.dtype} on {weight.device}")
        raw = model.config.to_dict() | {"architectures": None}
        expect(raw.get("quantization_config") is None, "quantization_config", "none; atb.LLM reads its files", "one")
        config = WRITTEN[raw["model_type"]].parse(raw, "config")
        _check_rope(model.model.rotary_emb, config)
        self.window = min(filter(None, map(config.window, range(config.num_hidden_layers))), default=None)
        self.vocabulary = config.vocab_size
        decoder = Decoder(raw, weights, device=self.device, dtype=_narrowest(model))
        self.kv_spec = decoder.kv_spec._replace(dtype=self.dtype)

        def step(batch: Batch, memory: torch.Tensor, wanted: torch.Tensor) -> Any:
            hidden = decoder.body(batch, [layer.unbind() for layer in memory.unbind()])
            return decoder.head(gather(hidden, wanted)).to(memory.dtype)

        self._step: Callable[..., torch.Tensor] = FunctionGraph(step, Options(), _VARYING)

    def logits(self, pages: Pages, ids: np.ndarray, positions: np.ndarray, mask: np.ndarray, keep: int) -> torch.Tensor:
        """Adds the columns `ids` to the pages, and gives the logits of the last `keep`: zeros for padding."""
        rows, length = ids.shape
        real = mask[:, -length:]
        slots = pages.take(int(real.sum()))
        table = np.concatenate([pages.table, np.full(ids.shape, PADDING, np.int32)], 1)
        table[:, -length:][real] = slots
        if (table[mask] == PADDING).any():
            raise AtbError("attention_mask: shows tokens that an earlier call's mask hid, and that are not cached")

        lengths = mask.sum(1)
        # Widths are powers of two, so that a growing sequence seldom needs a new plan.
        width = max(power_of_two(int(lengths.max())), _MIN_TABLE_WIDTH)
        visible = np.zeros((rows, width), np.int32)
        visible[np.arange(width) < lengths[:, None]] = table[mask]
        starts = np.concatenate([[0], real.sum(1).cumsum()])
        batch = Batch(*map(self._tensor, (ids[real], positions[real], starts, lengths, visible, slots)))

        kept = real[:, -keep:]
        wanted = (real.cumsum().reshape(real.shape) - 1)[:, -keep:][kept]
        logits = self._step(batch, pages.memory, self._tensor(wanted))
        pages.table = table
        if kept.all():
            return logits.view(*kept.shape, -1)
        padded = logits.new_zeros(*kept.shape, self.vocabulary)
        padded[self._tensor(kept)] = logits
        return padded

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(self.device)


def _check_modules(model: Any) -> None:
    family = _FAMILIES.get(model.config.model_type)
    stock = family and getattr(transformers, f"{family}ForCausalLM")
    wanted = "one of " + ", ".join(f"{name}ForCausalLM" for name in _FAMILIES.values())
    expect(stock and type(model).forward is stock.forward, "model", wanted, type(model).__name__)
    own = {(stock.__module__, f"{family}{part}") for part in _PARTS} | {("transformers.activations", "SiLUActivation")}
    for name, module in list(model.named_modules())[1:]:
        kind = type(module)
        known = kind in _TORCH_PARTS or (kind.__module__, kind.__name__) in own
        expect(known, name, "the module that transformers made", f"{kind.__module__}.{kind.__name__}")
        expect(not is_intercepted(module), name, "a module without hooks", "a hook, or a forward of its own")


def _check_rope(rotary: Any, config: ModelConfig) -> None:
    """A model that was cast to 16 bits has rounded its frequencies, which is no reason to refuse it."""
    theirs, ours = rotary.inv_freq.float().cpu(), config.rope.frequencies(config.head_size)
    roundings = [ours.to(dtype).float() for dtype in (torch.float32, torch.float16, torch.bfloat16)]
    same = theirs.shape == ours.shape and any(torch.allclose(theirs, x, rtol=1e-5, atol=0) for x in roundings)
    same = same and abs(rotary.attention_scaling - config.rope.amplitude()) < 1e-6
    expect(same, "model.rotary_emb", "the frequencies that the config gives", "others")


def _narrowest(model: Any) -> torch.dtype:
    """Most fp32 models were widened from a bf16 checkpoint. Packed as bf16 they lose nothing, in half the bytes."""
    dtype: torch.dtype = model.dtype
    if dtype != torch.float32 or backend_for(model.device).activation_dtype(torch.bfloat16) != dtype:
        return dtype
    matrices = (weight.detach() for weight in model.parameters() if weight.dim() > 1)
    return torch.bfloat16 if all(torch.equal(weight, weight.bfloat16().float()) for weight in matrices) else dtype
