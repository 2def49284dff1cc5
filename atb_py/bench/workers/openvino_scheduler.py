"""OpenVINO GenAI's continuous batching, with paged attention: THREADS FOLDER PROPERTY=VALUE..."""

import itertools
from functools import partial
from typing import Any

import numpy as np
import openvino as ov  # type: ignore[import-not-found]
import openvino_genai as genai  # type: ignore[import-not-found]

from .protocol import Generate, Prompts, Steps, serve

_request_ids = itertools.count()


def load(threads: int, folder: str, *properties: str) -> Generate:
    scheduler = genai.SchedulerConfig()
    scheduler.enable_prefix_caching = False
    scheduler.max_num_batched_tokens = 4096  # above every prompt, so that a prefill is one step
    scheduler.cache_size = 1  # GB. One that grows is freed whenever the requests end, and made again on the clock.
    config = {"INFERENCE_NUM_THREADS": threads, **dict(text.split("=") for text in properties)}
    return partial(_generate, genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", config))


def _generate(pipeline: Any, prompts: Prompts, room: int) -> Steps:
    config = genai.GenerationConfig(max_new_tokens=1 + room, ignore_eos=True, apply_chat_template=False)
    handles = [pipeline.add_request(next(_request_ids), ov.Tensor(np.array([ids])), config) for ids in prompts]
    try:
        while True:
            while not all(handle.can_read() for handle in handles):
                pipeline.step()
            yield [handle.read()[0].generated_ids[-1] for handle in handles]
    finally:
        for handle in handles:
            handle.cancel()
        while pipeline.has_non_finished_requests():
            pipeline.step()


if __name__ == "__main__":
    serve(load)
