"""A model's weights as a planned step, and what it takes to be sure that they are still the model's."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from atb_py.errors import AtbError, expect
from atb_py.graphs.function_graph import FunctionGraph
from atb_py.graphs.passes import Options
from atb_py.graphs.running.stamps import ModuleStamp
from atb_py.integrations.transformers import states
from atb_py.integrations.transformers.cache import PADDING, Layout, adopt
from atb_py.integrations.transformers.stock import check_stock
from atb_py.kernels.devices import backend_for
from atb_py.models.decoder import VARYING, Batch, Decoder
from atb_py.ops.movement.gather import gather
from atb_py.tiling.base.platform import power_of_two

_MIN_TABLE_WIDTH = 64

_VARYING = {**VARYING, "wanted": {0: "rows of logits"}}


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
        check_stock(model)
        self.device, self.dtype, self._config = model.device, model.dtype, model.config
        raw = model.config.to_dict() | {"architectures": None}
        expect(raw.get("quantization_config") is None, "quantization_config", "none; atb.LLM reads its files", "one")
        # A latent is cut only for a vendor's attention, which takes no pages of one token.
        decoder = Decoder(raw, _weights(model), device=self.device, dtype=_narrowest(model), _cuts_latents=False)
        specs, text = decoder.layer_specs, model.config.get_text_config()
        layers = len(DynamicCache(config=model.config).layers)
        expect(len(specs) == layers and any(spec.paged for spec in specs), "model", "attention in its layers", "other")
        self.layout = Layout([spec._replace(dtype=self.dtype) for spec in specs], getattr(text, "kv_lora_rank", None))
        # So many columns back, the stock model still counts padding as if it were tokens.
        self.window = min(filter(None, (1 if spec.states else spec.window for spec in specs)), default=None)
        self.vocabulary, self._stretches = decoder._config.vocab_size, bool(decoder._config.rope_limit)
        recurrent = [i for i, spec in enumerate(specs) if spec.states]

        def step(batch: Batch, memory: list[Tensor], held: list[list[Tensor]], wanted: Tensor, **extras: Any) -> Any:
            kv = layout.by_layer(memory)
            for i, own in zip(recurrent, held, strict=True):
                kv[i] += own
            return decoder.head(gather(decoder.body(batch, kv, **extras), wanted)).to(memory[0].dtype)

        layout, self._recurrent = self.layout, recurrent
        varying = _VARYING | {f"memory[{i}]": {1: "pages"} for i in range(len(layout.stacks))}
        self._step: Callable[..., Tensor] = FunctionGraph(step, Options(), varying)

    def logits(self, cache: Any, ids: np.ndarray, positions: np.ndarray, mask: np.ndarray, keep: int) -> Tensor:
        """Adds the columns `ids` to the cache, and gives the logits of the last `keep`: zeros for padding."""
        pages = adopt(cache, self._config, self.layout, self.device, len(ids))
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
        held = [states.take(cache.layers[i], self.layout.specs[i], rows, self.device) for i in self._recurrent]
        extras = {"state_ids": np.arange(rows)} if held else {}
        if self._stretches:  # transformers goes by the longest row
            extras["rope_lengths"] = np.full(len(slots), positions.max() + 1)
        tensors = {name: self._tensor(values) for name, values in extras.items()}
        logits = self._step(batch, pages.memory, held, self._tensor(wanted), **tensors)
        pages.table = table
        for i, own in zip(self._recurrent, held, strict=True):
            states.put_back(cache.layers[i], own, table.shape[1], self.dtype)
        if kept.all():
            return logits.view(*kept.shape, -1)
        padded = logits.new_zeros(*kept.shape, self.vocabulary)
        padded[self._tensor(kept)] = logits
        return padded

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)


def _weights(model: Any) -> dict[str, Tensor]:
    weights: dict[str, Tensor] = model.state_dict()
    for name, weight in weights.items():
        plain = weight.device == model.device and type(weight) is Tensor
        fits = plain and (weight.dtype in (model.dtype, torch.float32) or not weight.is_floating_point())
        expect(fits, name, f"a plain {model.dtype} tensor on {model.device}", f"{weight.dtype} on {weight.device}")
    return weights


def _narrowest(model: Any) -> torch.dtype:
    """Most fp32 models were widened from a bf16 checkpoint. Packed as bf16 they lose nothing, in half the bytes."""
    dtype: torch.dtype = model.dtype
    if dtype != torch.float32 or backend_for(model.device).activation_dtype(torch.bfloat16) != dtype:
        return dtype
    matrices = (weight.detach() for weight in model.parameters() if weight.dim() > 1)
    return torch.bfloat16 if all(torch.equal(weight, weight.bfloat16().float()) for weight in matrices) else dtype
