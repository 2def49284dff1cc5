"""OpenVINO's stateful model, with SDPA: THREADS FOLDER PROPERTY=VALUE...

This is what GenAI's LLMPipeline runs for ATTENTION_BACKEND="SDPA". The loop is here because that one cannot pause a
batch between two steps.
"""

from functools import partial
from typing import Any

import numpy as np
import openvino as ov  # type: ignore[import-not-found]

from .protocol import Generate, Prompts, Steps, serve


def load(threads: int, folder: str, *properties: str) -> Generate:
    core = ov.Core()
    model = core.read_model(f"{folder}/openvino_model.xml")
    _keep_last_position(model)
    config = {"INFERENCE_NUM_THREADS": threads, **dict(text.split("=") for text in properties)}
    return partial(_generate, core.compile_model(model, "CPU", config).create_infer_request())


def _keep_last_position(model: Any) -> None:
    """As LLMPipeline does, or a prefill would compute the logits of every position."""
    head = [node for node in model.get_ordered_ops() if node.get_type_name() == "MatMul"][-1]
    last = ov.opset13.gather(head.input_value(0), np.array([-1]), np.array(1))
    head.input(0).replace_source_output(last.output(0))
    model.validate_nodes_and_infer_types()


def _generate(request: Any, prompts: Prompts, _room: int) -> Steps:
    request.reset_state()
    ids, cached = np.array(prompts), 0
    while True:
        length = cached + ids.shape[1]
        inputs = {
            "input_ids": ids,
            "attention_mask": np.ones((len(ids), length), np.int64),
            "position_ids": np.tile(np.arange(cached, length), (len(ids), 1)),
            "beam_idx": np.arange(len(ids), dtype=np.int32),
        }
        ids, cached = request.infer(inputs, share_inputs=True, share_outputs=True)["logits"].argmax(-1), length
        yield ids[:, 0].tolist()


if __name__ == "__main__":
    serve(load)
