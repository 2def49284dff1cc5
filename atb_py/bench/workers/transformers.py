"""transformers' own generate(): THREADS FOLDER DTYPE"""

import threading
from functools import partial
from queue import SimpleQueue
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from .protocol import Generate, Prompts, Steps, serve


def load(threads: int, folder: str, dtype: str) -> Generate:
    torch.set_num_threads(threads)
    return partial(_generate, AutoModelForCausalLM.from_pretrained(folder, dtype=dtype))


def _generate(model: Any, prompts: Prompts, room: int) -> Steps:
    """generate() cannot pause, so it runs in a thread, and its stopping criterion waits after each step."""
    chosen, stop = SimpleQueue[Any](), SimpleQueue[bool]()

    def pause(ids: torch.Tensor, _scores: object, **_: object) -> torch.Tensor:
        chosen.put(ids[:, -1].tolist())
        return torch.full((len(ids),), stop.get())

    def run() -> None:
        try:
            lengths = {"min_new_tokens": 1 + room, "max_new_tokens": 1 + room}
            model.generate(torch.tensor(prompts), do_sample=False, stopping_criteria=[pause], **lengths)
        finally:
            chosen.put(None)  # so that a failure leaves nobody waiting

    (thread := threading.Thread(target=run)).start()
    try:
        while tokens := chosen.get():
            yield tokens
            stop.put(False)
    finally:
        stop.put(True)
        thread.join()


if __name__ == "__main__":
    serve(load)
