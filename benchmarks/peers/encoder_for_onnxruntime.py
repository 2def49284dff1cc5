"""MODEL OUT: exports a BERT model, fuses it with ONNX Runtime's optimizer for transformers, and quantizes it."""

import sys
from pathlib import Path

import onnx
import torch
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.transformers.optimizer import optimize_model
from plain_encoder import PlainEncoder, examples

encoder, out = PlainEncoder(sys.argv[1], sdpa=False), Path(sys.argv[2])
config = encoder.model.config
out.mkdir()
for form, inputs in examples().items():
    wide, narrow = (str(out / f"{form}-{weights}.onnx") for weights in ("fp32", "int8"))
    axes = {name: {0: "batch", 1: "tokens"} for name in inputs}
    torch.onnx.export(
        encoder,
        tuple(inputs.values()),
        wide,
        input_names=list(inputs),
        dynamic_axes=axes,
        opset_version=17,
        dynamo=False,
    )
    fused = optimize_model(wide, "bert", config.num_attention_heads, config.hidden_size)
    # It says nothing when a pattern does not match, and the peer would then be a slow one.
    if (count := fused.get_fused_operator_statistics()["Attention"]) != config.num_hidden_layers:
        sys.exit(f"{count} of {config.num_hidden_layers} attentions were fused")
    fused.save_model_to_file(wide)
    quantize_dynamic(wide, narrow, per_channel=True, extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT})
