"""OpenVINO on an encoder. Its own arguments: FILE PRECISION static|dynamic"""

import openvino as ov  # type: ignore[import-not-found]

from .encoding import Inputs, Run, serve


def load(threads: int, inputs: Inputs, file: str, precision: str, shapes: str) -> Run:
    core = ov.Core()
    model = core.read_model(file)
    if shapes == "static":
        model.reshape({name: x.shape for name, x in inputs.items()})
    config = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": precision, "PERFORMANCE_HINT": "LATENCY"}
    request = core.compile_model(model, "CPU", config).create_infer_request()
    return lambda: request.infer(inputs, share_inputs=True, share_outputs=True)[0]


if __name__ == "__main__":
    serve(load)
