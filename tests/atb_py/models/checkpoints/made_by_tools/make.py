"""Makes the checkpoints beside this file: a random one-layer llama, quantized by GPTQ's and AWQ's own tools.

weights.json has the SHA-256 of each matrix in fp16, as GPT-QModel dequantizes it. Run this in an environment of its
own, with auto-round 0.16.1 and gptqmodel 7.7.0, and with TORCHDYNAMO_DISABLE=1.
"""

import hashlib
import json
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
from auto_round import AutoRound
from gptqmodel.nn_modules.qlinear.torch import TorchLinear
from gptqmodel.quantization.awq.utils.packing_utils import dequantize_gemm, pack_awq
from gptqmodel.utils.model import convert_gptq_v1_to_v2_format_module, convert_gptq_v2_to_v1_format_module
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

HERE, GROUP, WIDTH = Path(__file__).parent, 32, 64
GPTQ_PARTS = ("qweight", "qzeros", "scales", "g_idx")


def random_model():
    torch.manual_seed(0)
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64}
    sizes = {"vocab_size": 32, "hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 1}
    model = LlamaForCausalLM(LlamaConfig(**sizes, **heads, tie_word_embeddings=True)).half().requires_grad_(False)
    for name, weight in model.named_parameters():
        weight.normal_(1 if "norm" in name else 0, 0.15)
    out = model.model.layers[0].self_attn.o_proj.weight
    out[3].abs_(), out[9].abs_().neg_()  # for the lowest zero point, and the highest
    return model


def by_auto_round(name, scheme, sym, format):
    with tempfile.TemporaryDirectory() as folder:
        random_model().save_pretrained(base := f"{folder}/base")
        AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").save_pretrained(base)
        options = {"iters": 0, "disable_opt_rtn": True, "device_map": "cpu", "enable_torch_compile": False}
        rounder = AutoRound(base, scheme=scheme, group_size=GROUP, sym=sym, **options)
        rounder.quantize_and_save(f"{folder}/out", format=format)
        (HERE / name).mkdir(exist_ok=True)
        for file in ("config.json", "model.safetensors"):
            shutil.copyfile(next(Path(folder, "out").rglob(file)), HERE / name / file)


def gptq_layer(bits, outputs):
    return TorchLinear(bits, GROUP, sym=False, desc_act=True, in_features=WIDTH, out_features=outputs)


def by_gptqmodel(name, **settings):
    """Its packers, on weights that are rounded to nearest. A random order stands in for that of the activations."""
    model, bits = random_model(), settings["bits"]
    tensors = {key: value for key, value in model.state_dict().items() if "_proj" not in key and "lm_head" not in key}
    for module, linear in model.named_modules():
        if not module.endswith("_proj"):
            continue
        if not module.endswith(("k_proj", "v_proj", "up_proj")):  # these have the input of the one before
            groups = (torch.randperm(WIDTH) if settings.get("desc_act") else torch.arange(WIDTH)).int() // GROUP
        members = linear.weight[:, groups.argsort()].unflatten(1, (-1, GROUP)).float()
        low, high = members.amin(2).clamp(max=0), members.amax(2).clamp(min=0)
        scales = ((high - low) / (2**bits - 1)).half()
        zeros = (-low / scales).round().clamp(0, 2**bits - 1)
        codes = (linear.weight / scales[:, groups].float() + zeros[:, groups]).round().clamp(0, 2**bits - 1)
        if settings["quant_method"] == "awq":
            parts = (*pack_awq(codes.T.int(), zeros.T.int(), bits), scales.T)
        else:
            linear.weight.data = (codes - zeros[:, groups]) * scales[:, groups]
            (layer := gptq_layer(bits, len(codes))).pack_original(linear, scales.float(), zeros, groups)
            if settings["checkpoint_format"] == "gptq":
                convert_gptq_v2_to_v1_format_module(layer, SimpleNamespace(bits=bits, pack_dtype=torch.int32))
            parts = [getattr(layer, part) for part in GPTQ_PARTS]
        tensors |= {f"{module}.{key}": part.contiguous().clone() for key, part in zip(GPTQ_PARTS, parts, strict=False)}
    model.config.quantization_config = {"group_size": GROUP, "meta": {"quantizer": ["gptqmodel:7.7.0"]}, **settings}
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(HERE / name)
    save_file(tensors, HERE / name / "model.safetensors")


def dequantized(settings, qweight, qzeros, scales, g_idx):
    if settings["quant_method"] == "awq":
        return dequantize_gemm(qweight, qzeros, scales, settings["bits"], GROUP).T
    layer = gptq_layer(settings["bits"], scales.shape[1])
    layer.load_state_dict({"qweight": qweight, "qzeros": qzeros, "scales": scales, "g_idx": g_idx})
    if settings.get("checkpoint_format", "gptq") == "gptq":
        convert_gptq_v1_to_v2_format_module(layer, settings["bits"], torch.int32)
    return layer.dequantize_weight().T


def write_digests(folder):
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    tensors, digests = load_file(folder / "model.safetensors"), {}
    for module in (name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")):
        weight = dequantized(settings, *(tensors.get(f"{module}.{part}") for part in GPTQ_PARTS))
        digests[f"{module}.weight"] = hashlib.sha256((weight.half() + 0).contiguous().numpy()).hexdigest()
    (folder / "weights.json").write_text(json.dumps(digests, indent=2) + "\n")


if __name__ == "__main__":
    by_auto_round("gptq-4-symmetric", "W4A16", True, "auto_gptq")
    by_auto_round("gptq-8-symmetric", "W8A16", True, "auto_gptq")
    by_auto_round("awq-4", "W4A16", False, "auto_awq")
    by_gptqmodel("gptq-4-ordered", quant_method="gptq", bits=4, desc_act=True, checkpoint_format="gptq")
    by_gptqmodel("gptq-v2-8-ordered", quant_method="gptq", bits=8, desc_act=True, checkpoint_format="gptq_v2")
    by_gptqmodel("awq-8", quant_method="awq", bits=8, version="gemm")
    for config in HERE.glob("*/config.json"):
        write_digests(config.parent)
