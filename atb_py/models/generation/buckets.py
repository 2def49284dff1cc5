"""Decode steps on an accelerator: each is padded to one of a few sizes, and replays the device graph of that size."""

from collections.abc import Sequence

import torch
from torch import Tensor

from atb_py.graphs.function_graph import FunctionGraph
from atb_py.graphs.tracing import nesting
from atb_py.kernels.known_values import knowing
from atb_py.models.families.step import KVMemory
from atb_py.models.generation.batching import Columns, split
from atb_py.tiling.base.platform import power_of_two, round_up

_ALIGNED = 4  # 32-bit values in 16 bytes: Triton compiles anew for a pointer that is less aligned
_NOWHERE = ("slots", "window_slots", "state_ids")  # a sequence that only pads has -1 for these


class Buckets:
    """For one thread at a time, as a bucket has one set of tensors."""

    def __init__(self, graph: FunctionGraph, device: torch.device) -> None:
        self._graph, self._device = graph, device
        self._buckets: dict[tuple[int, int], _Bucket] = {}
        self._kv: KVMemory | None = None

    def step(self, columns: Columns, kv: KVMemory, lengths: Sequence[int] | None) -> list[Tensor]:
        """Takes one token of each sequence, from the host or the device. A later step overwrites the padded results.

        `lengths` are the sequences', if the host knows them.
        """
        if kv is not self._kv:
            self._buckets, self._kv = {}, kv
        sequences, width = columns["block_table"].shape
        with torch.inference_mode(False):
            if (key := (power_of_two(sequences), width)) not in self._buckets:
                self._buckets[key] = _Bucket(self._graph, kv, columns, key[0], self._device)
            return self._buckets[key].step(columns, lengths)


class _Bucket:
    """The columns lie in one tensor, so that one copy brings them to the device."""

    def __init__(self, graph: FunctionGraph, kv: KVMemory, like: Columns, sequences: int, device: torch.device) -> None:
        more, source = sequences - len(like["seq_lens"]), like["seq_lens"].device
        self._forms = {
            name: (torch.Size([len(x) + more, *x.shape[1:]]), torch.float32 if x.is_floating_point() else torch.int32)
            for name, x in like.items()
        }
        self._sizes = [round_up(shape.numel(), _ALIGNED) for shape, _ in self._forms.values()]
        # A sequence that only pads has one token, no keys and no place.
        self._padding = torch.zeros(sum(self._sizes), dtype=torch.int32, device=source)
        padding = self._as_columns(self._padding)
        padding["query_start_loc"].copy_(torch.arange(sequences + 1, device=source))
        for name in padding.keys() & _NOWHERE:
            padding[name].fill_(-1)
        self._on_device, tensors = self._padding.to(device, copy=True), list[Tensor]()
        batch, extras = split(self._as_columns(self._on_device))
        self._lengths, self._starts = batch.seq_lens, batch.query_start_loc
        nesting.flatten([batch, kv, extras], tensors)
        self._replay = graph._setup(batch, kv, **extras).bind(tensors)

    def _as_columns(self, flat: Tensor) -> Columns:
        parts = zip(flat.split(self._sizes), self._forms.items(), strict=True)
        return {name: part[: shape.numel()].view(dtype).view(shape) for part, (name, (shape, dtype)) in parts}

    def step(self, columns: Columns, lengths: Sequence[int] | None) -> list[Tensor]:
        flat = self._padding.clone()
        for name, place in self._as_columns(flat).items():
            place[: len(columns[name])] = columns[name]
        self._on_device.copy_(flat, non_blocking=True)
        count = len(self._lengths)
        padded = None if lengths is None else [*lengths, *[0] * (count - len(lengths))]
        with knowing((self._lengths, padded), (self._starts, range(count + 1))):
            return self._replay()
