"""MODEL OUT: converts a BERT model for OpenVINO: in fp32, with int8 weights, and with int8 activations too."""

import sys
from pathlib import Path

import nncf
import openvino as ov
from plain_encoder import PlainEncoder, examples

CALIBRATION_BATCHES = 8

encoder, out = PlainEncoder(sys.argv[1], sdpa=True), Path(sys.argv[2])
for form, inputs in examples().items():
    model = ov.convert_model(encoder, example_input=inputs, input=[[-1, -1]] * len(inputs))
    samples = [{name: x.numpy() for name, x in examples(i)[form].items()} for i in range(CALIBRATION_BATCHES)]
    versions = {
        "fp32": model,
        "int8-weights": nncf.compress_weights(model.clone(), mode=nncf.CompressWeightsMode.INT8_SYM),
        "int8-calibrated": nncf.quantize(
            model.clone(), nncf.Dataset(samples), model_type=nncf.ModelType.TRANSFORMER, subset_size=len(samples)
        ),
    }
    for weights, version in versions.items():
        ov.save_model(version, out / f"{form}-{weights}.xml", compress_to_fp16=False)
