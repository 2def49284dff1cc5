"""The host's time for each launch on CUDA, against a driver that does nothing. It needs no GPU.

    PYTHONPATH=.venv-triton:tests/support python benchmarks/launching.py

Triton compiles for an H100 and is called as usual. Matrix products stop at torch's door.
"""

import time
from collections import Counter

import pytest
import stand_in_driver
import torch
import transformers

import atb_py as atb
from atb_py.models.generation.batching import Run, columns_of, split
from atb_py.models.generation.kv_pool import layout_of

from simulated import CPU, simulating

SIZES = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2}
LAYERS, ROUNDS = 32, 200


def main() -> None:
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=LAYERS, **SIZES))
    with pytest.MonkeyPatch.context() as patch, simulating(patch):
        stand_in_driver.install(patch, lambda *_: None)
        patch.setattr(torch, "mm", lambda *_, **__: None)
        decoder = atb.Decoder(model.config.to_dict(), model.state_dict(), dtype="bfloat16")
        layout = layout_of(decoder)
        kv, _ = layout.carve(torch.zeros(layout.bytes_for(512), dtype=torch.uint8, device=CPU), layout.needs(512))

        def seconds(tokens: int) -> float:
            batch, _ = split(columns_of([Run.example(layout, [0] * tokens)], scaled=False))
            start = time.perf_counter()
            decoder.step(batch, kv)
            return time.perf_counter() - start

        warm = min(seconds(100) for _ in range(ROUNDS))
        new = min(seconds(tokens) for tokens in range(101, 121))
        batch, _ = split(columns_of([Run.example(layout, [0] * 100)], scaled=False))
        kinds = Counter(launch.kernel.startswith("torch") for launch in decoder.step.setup([batch, kv]).launches)
    print(f"A prefill step of {LAYERS} layers: {kinds[False]} kernels and {kinds[True]} products")
    print(f"{warm * 1e3:.2f} ms, or {warm * 1e6 / kinds.total():.1f} us a launch; {new * 1e3:.1f} ms at a new size")


if __name__ == "__main__":
    main()
