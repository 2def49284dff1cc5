"""ONNX Runtime on an encoder. Its own argument: FILE"""

import onnxruntime  # type: ignore[import-not-found]

from .encoding import Inputs, Run, serve


def load(threads: int, inputs: Inputs, file: str) -> Run:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    inputs = {one.name: inputs[one.name].astype(one.type.removeprefix("tensor(")[:-1]) for one in session.get_inputs()}
    return lambda: session.run(None, inputs)[0]


if __name__ == "__main__":
    serve(load)
