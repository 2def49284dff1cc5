"""Runs LLM's steps. On an accelerator, a decode step is padded to a bucket's size and replays its device graph."""

import torch

from atb_py.graphs.tracing import nesting
from atb_py.kernels.devices import backend_for
from atb_py.models.decoder import Decoder
from atb_py.models.families.lora import LoraBatch
from atb_py.models.families.step import Batch, KVMemory
from atb_py.tiling.base.platform import power_of_two, round_up

_ALIGNED = 4  # int32 values in 16 bytes: Triton compiles anew for a pointer that is less aligned


class Stepper:
    """For one thread at a time, as a bucket has one set of tensors."""

    def __init__(self, decoder: Decoder, kv: KVMemory) -> None:
        self.decoder, self._kv = decoder, kv
        self._replays = backend_for(decoder.device).replays
        self._buckets: dict[tuple[int, int], _Bucket] = {}

    def __call__(self, batch: Batch, lora: LoraBatch | None = None) -> torch.Tensor:
        """Takes an int32 batch on the CPU, and gives the logits of each sequence's last token there, in fp32."""
        sequences, width = batch.block_table.shape
        if not self._replays or len(batch.token_ids) > sequences or lora:
            logits: torch.Tensor = self.decoder.step(*self._arguments(batch, lora))
            return logits.float().cpu()
        key = (power_of_two(sequences), width)
        with torch.inference_mode(False):
            if key not in self._buckets:
                self._buckets[key] = _Bucket(self.decoder, self._kv, *key)
            return self._buckets[key].step(batch).to("cpu", torch.float32, copy=True)

    def every_logit(self, batch: Batch, lora: LoraBatch | None) -> torch.Tensor:
        """Those of every token, on the device."""
        logits: torch.Tensor = self.decoder.head(self.decoder.body(*self._arguments(batch, lora)))
        return logits

    def _arguments(self, batch: Batch, lora: LoraBatch | None) -> tuple[object, ...]:
        if self._replays:
            batch = Batch(*(tensor.to(self.decoder.device) for tensor in batch))
        return (batch, self._kv, lora) if lora else (batch, self._kv)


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
