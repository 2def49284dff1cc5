"""The Qwens that have the gated delta rule in most layers."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from atb_py.errors import expect
from atb_py.kernels.coded import Coding
from atb_py.models.checkpoints.gguf.architectures.architecture import (
    DENSE,
    EXPERTS,
    POST_NORM,
    QK_NORMS,
    Architecture,
    Config,
)
from atb_py.models.checkpoints.gguf.keys import Keys
from atb_py.models.checkpoints.gguf.tensors import FileTensors, each_value, less_one, with_rows
from atb_py.models.families.limits import MAX_WIDTH
from atb_py.models.stored import Stored

_DELTA = {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}
_NAMES = DENSE | QK_NORMS | POST_NORM | _DELTA
_SHARED_EXPERT = {
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")},
}


class Qwen35(Architecture):
    model_type = "qwen3_5_text"
    names = _NAMES

    def __init__(self, keys: Keys, tensors: FileTensors) -> None:
        super().__init__(keys, tensors)
        self.key_heads, self.key_size = keys.count("ssm.group_count"), keys.count("ssm.state_size")
        self.value_heads, self.values = keys.count("ssm.time_step_rank"), keys.count("ssm.inner_size", most=MAX_WIDTH)
        keys.expect(self.value_heads % self.key_heads == 0, "ssm.time_step_rank", f"a multiple of {self.key_heads}")
        keys.expect(self.values % self.value_heads == 0, "ssm.inner_size", f"a multiple of {self.value_heads}")

    def attention(self) -> Config:
        usual = self.all_but_each(self.keys.count("full_attention_interval", 4))
        recurrent = self.keys.each("attention.recurrent_layers", self.layers) or usual
        return super().attention() | {
            "layer_types": ["linear_attention" if own else "full_attention" for own in recurrent],
            "linear_conv_kernel_dim": self.keys.count("ssm.conv_kernel"),
            "linear_num_key_heads": self.key_heads,
            "linear_key_head_dim": self.key_size,
            "linear_num_value_heads": self.value_heads,
            "linear_value_head_dim": self.values // self.value_heads,
        }

    def rope(self) -> Config:
        self.keys.ignore("rope.dimension_sections")  # for images: in a text, each section has the same position
        return self.scaled_rope() | self.partial_rope()

    def restore(self) -> None:
        super().restore()
        self.restore_heads()
        self.tensors.change(r"(?!ssm_)\w+_norm\.weight", less_one)
        self.tensors.change("ssm_a", lambda decay: each_value(decay, lambda negative: (-negative).log()))
        self.tensors.change(r"ssm_conv1d\.weight", _with_one_channel)

    def restore_heads(self) -> None:
        """transformers keeps the value heads of a key head together. The file deals them out in rounds."""
        if self.value_heads == self.key_heads:
            return
        keys = 2 * self.key_heads * self.key_size
        self.tensors.change(r"(attn_qkv|ssm_conv1d)\.weight", partial(self._rows, keys, self.values))
        self.tensors.change(r"attn_gate\.weight", partial(self._rows, 0, self.values))
        self.tensors.change(r"ssm_(alpha|beta)\.weight|ssm_a|ssm_dt\.bias", partial(self._rows, 0, self.value_heads))
        self.tensors.change(r"ssm_out\.weight", self._columns)

    def _places(self, count: int) -> Tensor:
        """Where the file has each of so many rows, which the value heads share."""
        rounds = torch.arange(count, device="cpu").view(self.value_heads // self.key_heads, self.key_heads, -1)
        return rounds.transpose(0, 1).flatten()

    def _rows(self, first: int, count: int, stored: Stored) -> Stored:
        def gathered(rows: Tensor) -> Tensor:
            return rows.index_select(0, torch.cat([torch.arange(first, device="cpu"), first + self._places(count)]))

        return with_rows(stored, first + count).map_rows(stored.shape, gathered)

    def _columns(self, stored: Stored) -> Stored:
        """A block of codes may span two heads. So codes stay where they are, and the input is gathered."""
        expect(stored.shape[1:] == (self.values,), "its shape", f"{self.values} columns", list(stored.shape))
        places = self._places(self.values)
        if isinstance(stored.form, Coding):
            return replace(stored, order=places.argsort())
        return stored.map_rows(stored.shape, lambda matrix: matrix[:, places])


class Qwen35Moe(Qwen35):
    model_type = "qwen3_5_moe_text"
    names = _NAMES | EXPERTS | _SHARED_EXPERT

    def mlp(self) -> Config:
        self.keys.ignore("feed_forward_length")  # no layer is dense
        shared = self.keys.count("expert_shared_feed_forward_length")
        return self.experts() | {"shared_expert_intermediate_size": shared}

    def restore(self) -> None:
        super().restore()
        self.tensors.change(r"ffn_gate_inp_shexp\.weight", _as_matrix)


class Qwen3Next(Qwen35Moe):
    """It runs as a Qwen3.5, which differs only in holding Q, K and V apart from the gate. So does the file, often in
    two kinds of codes, which could not be joined."""

    def restore_heads(self) -> None:
        """Some projections are still one, with a stretch of rows for each key head."""
        key, value, heads = self.key_size, self.values // self.key_heads, self.value_heads // self.key_heads
        self._split("ssm_ba", {"ssm_beta": [heads], "ssm_alpha": [heads]})
        self._split("ssm_in", {"attn_qkv": [key, key, value], "attn_gate": [value]})  # in the first files

    def _split(self, whole: str, parts: dict[str, list[int]]) -> None:
        sizes = [size for own in parts.values() for size in own]

        def gathered(first: int, count: int, rows: Tensor) -> Tensor:
            pieces = rows.unflatten(0, (self.key_heads, -1)).split(sizes, 1)
            return torch.cat([piece.flatten(0, 1) for piece in pieces[first : first + count]])

        self.tensors.change(rf"{whole}\.weight", partial(with_rows, count=self.key_heads * sum(sizes)))
        for name in self.tensors.named(rf"{whole}\.weight"):
            stored, first = self.tensors.take(name), 0
            for part, own in parts.items():
                shape = (self.key_heads * sum(own), *stored.shape[1:])
                self.tensors[name.replace(whole, part)] = stored.map_rows(shape, partial(gathered, first, len(own)))
                first += len(own)


def _with_one_channel(taps: Stored) -> Stored:
    return taps.map_rows((taps.shape[0], 1, *taps.shape[1:]), lambda rows: rows.unsqueeze(1))


def _as_matrix(row: Stored) -> Stored:
    """ggml drops leading axes of one."""
    return row if len(row.shape) > 1 else row.map_rows((1, *row.shape), lambda vector: vector.unsqueeze(0))
