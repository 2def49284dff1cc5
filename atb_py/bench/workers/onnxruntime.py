"""ONNX Runtime GenAI: THREADS FOLDER"""

import json
from functools import partial
from typing import Any

import numpy as np
import onnxruntime_genai as genai  # type: ignore[import-not-found]

from .protocol import Generate, Prompts, Steps, serve


def load(threads: int, folder: str) -> Generate:
    config = genai.Config(folder)
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
    return partial(_generate, genai.Model(config))


def _generate(model: Any, prompts: Prompts, room: int) -> Steps:
    length = len(prompts[0]) + 1 + room
    params = genai.GeneratorParams(model)
    params.set_search_options(
        batch_size=len(prompts), min_length=length, max_length=length, do_sample=False, repetition_penalty=1.0
    )
    return _steps(genai.Generator(model, params), prompts)  # which makes its KV cache now, off the clock


def _steps(generator: Any, prompts: Prompts) -> Steps:
    generator.append_tokens(np.array(prompts, np.int32))
    while True:
        generator.generate_next_token()
        yield generator.get_next_tokens().tolist()


if __name__ == "__main__":
    serve(load)
