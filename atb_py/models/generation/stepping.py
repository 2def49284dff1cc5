"""Runs LLM's steps. On an accelerator, a decode step is padded to a bucket's size and replays its device graph."""

import threading

import torch

from atb_py.graphs.tracing import nesting
from atb_py.kernels.devices import backend_for
from atb_py.models.decoder import Decoder
from atb_py.models.families.network import Batch, KVMemory
from atb_py.tiling.base.platform import power_of_two, round_up

_ALIGNED = 4  # int32 values in 16 bytes: Triton compiles anew for a pointer that is less aligned


class Stepper:
    def __init__(self, decoder: Decoder, kv: KVMemory) -> None:
        self.decoder, self._kv = decoder, kv
        self._replays = backend_for(decoder.device).replays
        self._buckets: dict[tuple[int, int], _Bucket] = {}
        self._lock = threading.Lock()  # a bucket has one set of tensors

    def __call__(self, batch: Batch) -> torch.Tensor:
        """Takes an int32 batch on the CPU, and gives the logits there, in fp32."""
        sequences, width = batch.block_table.shape
        if not self._replays or len(batch.token_ids) > sequences:
            if self._replays:
                batch = Batch(*(tensor.to(self.decoder.device) for tensor in batch))
            logits: torch.Tensor = self.decoder.step(batch, self._kv)
            return logits.float().cpu()
        key = (power_of_two(sequences), width)
        with self._lock, torch.inference_mode(False):
            if key not in self._buckets:
                self._buckets[key] = _Bucket(self.decoder, self._kv, *key)
            return self._buckets[key].step(batch).to("cpu", torch.float32, copy=True)


class _Bucket:
    """The batch lies in one tensor, so that one copy brings it to the device."""

    def __init__(self, decoder: Decoder, kv: KVMemory, sequences: int, width: int) -> None:
        self._shapes = [(sequences,), (sequences,), (sequences + 1,), (sequences,), (sequences, width), (sequences,)]
        self._sizes = [round_up(torch.Size(shape).numel(), _ALIGNED) for shape in self._shapes]
        # A sequence that only pads has one token, no keys and no slot.
        self._padding = torch.zeros(sum(self._sizes), dtype=torch.int32, device="cpu")
        padding = self._as_batch(self._padding)
        padding.query_start_loc.copy_(torch.arange(sequences + 1))
        padding.slots.fill_(-1)
        self._on_device = self._padding.to(decoder.device, copy=True)
        arguments, tensors = [self._as_batch(self._on_device), kv], list[torch.Tensor]()
        nesting.flatten(arguments, tensors)
        self._replay = decoder.step.setup(arguments).bind(tensors)

    def _as_batch(self, flat: torch.Tensor) -> Batch:
        parts = zip(flat.split(self._sizes), self._shapes, strict=True)
        return Batch(*(part[: torch.Size(shape).numel()].view(shape) for part, shape in parts))

    def step(self, batch: Batch) -> torch.Tensor:
        flat = self._padding.clone()
        for place, values in zip(self._as_batch(flat), batch, strict=True):
            place[: len(values)] = values
        self._on_device.copy_(flat)
        return self._replay()[0][: len(batch.seq_lens)]
