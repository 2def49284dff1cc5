"""One processor for each model family. Each extends the stock one, and keeps its signature, which diffusers reads.

The projections and the attention stay diffusers' own, so adapters and attention back ends work as before.
"""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from diffusers.models.attention_dispatch import dispatch_attention_fn
from diffusers.models.attention_processor import CogVideoXAttnProcessor2_0, JointAttnProcessor2_0
from diffusers.models.transformers.transformer_flux import FluxAttnProcessor
from diffusers.models.transformers.transformer_hunyuan_video import HunyuanVideoAttnProcessor2_0
from diffusers.models.transformers.transformer_qwenimage import QwenDoubleStreamAttnProcessor2_0
from diffusers.models.transformers.transformer_wan import WanAttnProcessor
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from atb_py.integrations.diffusers.prologue import UnservedError, prepare


def _or_stock(call: Callable[..., Any]) -> Any:
    @functools.wraps(call)
    def guarded(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            if getattr(self, "_parallel_config", None):
                raise UnservedError("context parallelism")
            return call(self, *args, **kwargs)
        except UnservedError as unserved:
            reason = str(unserved)
        if reason not in self._warned and not torch.compiler.is_compiling():
            self._warned.add(reason)
            warnings.warn(f"atb-py does not serve {reason}; the stock processor runs instead", stacklevel=2)
        return _STOCK[type(self)].__call__(self, *args, **kwargs)

    return guarded


def _project(attn: Any, x: Tensor) -> Sequence[Tensor]:
    return attn.to_q(x), attn.to_k(x), attn.to_v(x)


def _project_text(attn: Any, x: Tensor | None) -> Sequence[Tensor]:
    return () if x is None else (attn.add_q_proj(x), attn.add_k_proj(x), attn.add_v_proj(x))


def _project_out(attn: Any, x: Tensor) -> Tensor:
    for layer in attn.to_out:
        x = layer(x)
    return x


def _attend(processor: Any, qkv: Sequence[Tensor], mask: Tensor | None) -> Tensor:
    """Gives [B, S, N*D]. A stock processor without `_attention_backend` always calls torch's attention."""
    q, k, v = qkv
    if not hasattr(processor, "_attention_backend"):
        return scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2)
    q, k, v = (x.transpose(1, 2) for x in qkv)
    return dispatch_attention_fn(q, k, v, attn_mask=mask, backend=processor._attention_backend).flatten(2)


class FluxProcessor(FluxAttnProcessor):
    @_or_stock
    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        image_rotary_emb: Any = None,
    ) -> Any:
        image, text = hidden_states, encoder_hidden_states
        if (text is None) != (attn.added_kv_proj_dim is None):
            raise UnservedError("a text stream without projections, or the reverse")
        if attn.fused_projections:
            streams = attn.to_qkv(image).chunk(3, -1), () if text is None else attn.to_added_qkv(text).chunk(3, -1)
        else:
            streams = _project(attn, image), _project_text(attn, text)
        words = 0 if text is None else text.shape[1]
        qkv = prepare(attn, *streams, text_first=True, tables=image_rotary_emb, rotated=words + image.shape[1])
        x = _attend(self, qkv, attention_mask)
        if text is None:
            return x
        return _project_out(attn, x[:, words:].contiguous()), attn.to_add_out(x[:, :words].contiguous())


class SD3Processor(JointAttnProcessor2_0):
    @_or_stock
    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Like the stock processor, it takes no notice of the mask."""
        x = _attend(
            self, prepare(attn, _project(attn, hidden_states), _project_text(attn, encoder_hidden_states)), None
        )
        if encoder_hidden_states is None:
            return _project_out(attn, x)
        image, text = x.tensor_split([hidden_states.shape[1]], 1)
        return _project_out(attn, image), text if attn.context_pre_only else attn.to_add_out(text)


class HunyuanVideoProcessor(HunyuanVideoAttnProcessor2_0):
    @_or_stock
    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        image_rotary_emb: Any = None,
    ) -> Any:
        video, text, length = hidden_states, encoder_hidden_states, hidden_states.shape[1]
        if text is not None and attn.add_q_proj is None:
            streams = [_project(attn, torch.cat([video, text], 1))]
        else:
            streams = [_project(attn, video), _project_text(attn, text)]
        x = _attend(self, prepare(attn, *streams, tables=image_rotary_emb, rotated=length), attention_mask)
        if text is None:
            return x, None
        video, text = x.tensor_split([length], 1)
        video = video if getattr(attn, "to_out", None) is None else _project_out(attn, video)
        return video, text if getattr(attn, "to_add_out", None) is None else attn.to_add_out(text)


class QwenImageProcessor(QwenDoubleStreamAttnProcessor2_0):
    @_or_stock
    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        encoder_hidden_states_mask: Tensor | None = None,
        attention_mask: Tensor | None = None,
        image_rotary_emb: Any = None,
    ) -> Any:
        image, text, mask, tables = hidden_states, encoder_hidden_states, encoder_hidden_states_mask, None
        if text is None or attention_mask is not None:
            raise UnservedError("an attention_mask, or a call without text")
        words, length = text.shape[1], image.shape[1]
        if mask is not None:
            mask = pad(mask, (0, length), value=1)[:, None, None]
        if image_rotary_emb is not None:
            if [turns.shape[0] for turns in image_rotary_emb] != [length, words]:
                raise UnservedError("rope tables without a row for each token")
            turns = torch.cat(image_rotary_emb[::-1])
            tables = [part.repeat_interleave(2, -1) for part in (turns.real, turns.imag)]
        streams = _project(attn, image), _project_text(attn, text)
        x = _attend(self, prepare(attn, *streams, text_first=True, tables=tables, rotated=words + length), mask)
        return _project_out(attn, x[:, words:].contiguous()), attn.to_add_out(x[:, :words].contiguous())


class CogVideoXProcessor(CogVideoXAttnProcessor2_0):
    @_or_stock
    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        image_rotary_emb: Any = None,
    ) -> Any:
        if attn.is_cross_attention:
            raise UnservedError("cross-attention")
        x, mask, tables = torch.cat([encoder_hidden_states, hidden_states], 1), attention_mask, None
        words, (batch, length, _) = encoder_hidden_states.shape[1], x.shape
        if mask is not None:
            mask = attn.prepare_attention_mask(mask, length, batch)
            mask = mask.view(batch, attn.heads, -1, mask.shape[-1])
        if image_rotary_emb is not None:
            # The text comes first, and is turned by no angle.
            cos, sin = image_rotary_emb
            tables = pad(cos, (0, 0, words, 0), value=1), pad(sin, (0, 0, words, 0))
        x = _project_out(attn, _attend(self, prepare(attn, _project(attn, x), tables=tables, rotated=length), mask))
        return x[:, words:], x[:, :words]


class WanProcessor(WanAttnProcessor):
    """For self-attention. Wan's cross-attention has no rope and nothing to join, and keeps its processor."""

    @_or_stock
    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        rotary_emb: Any = None,
    ) -> Any:
        x, tables = hidden_states, None
        if encoder_hidden_states is not None or attn.add_k_proj is not None:
            raise UnservedError("cross-attention")
        if rotary_emb is not None:
            # The stock rope reads one value of each pair: the first of cos, and the second of sin.
            tables = [table[..., i::2].repeat_interleave(2, -1).flatten(0, -2) for i, table in enumerate(rotary_emb)]
        projections = attn.to_qkv(x).chunk(3, -1) if attn.fused_projections else _project(attn, x)
        qkv = prepare(attn, projections, tables=tables, rotated=x.shape[1])
        return _project_out(attn, _attend(self, qkv, attention_mask))


_PROCESSORS = (FluxProcessor, SD3Processor, HunyuanVideoProcessor, QwenImageProcessor, CogVideoXProcessor, WanProcessor)
_STOCK: dict[type, Any] = {processor: processor.__base__ for processor in _PROCESSORS}
_OURS: dict[type, Any] = {stock: processor for processor, stock in _STOCK.items()}


def _swap(model: torch.nn.Module, classes: dict[type, Any]) -> list[Any]:
    """Gives the new processors. They are new objects, as models may share the old ones."""
    made = []
    module: Any
    for module in model.modules():
        old = getattr(module, "processor", None)
        if type(old) in classes and not (type(old) is WanAttnProcessor and module.is_cross_attention):
            made.append(classes[type(old)]())
            vars(made[-1]).update({name: value for name, value in vars(old).items() if name != "_warned"})
            module.set_processor(made[-1])
    return made


def install(model: torch.nn.Module, warned: set[str]) -> bool:
    """Whether the model had any processor to replace."""
    processors = _swap(model, _OURS)
    for processor in processors:
        processor._warned = warned
    return bool(processors)


def restore(model: torch.nn.Module) -> None:
    _swap(model, _STOCK)
