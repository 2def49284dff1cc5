"""Quantized copies of saved models. The compressed-tensors package rounds, packs and dequantizes."""

import json

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file
from torch.nn.functional import pad

from tiny_models import random_model, small_config


def save_quantized(source, folder, settings, quantize, chosen=lambda module: "_proj" in module or "experts" in module):
    """`quantize` gives a matrix's tensors, and its values. Gives transformers' model with those values."""
    from transformers import AutoModelForCausalLM

    tensors, values = {}, load_file(source / "model.safetensors")
    for name, weight in values.items():
        module = name.removesuffix(".weight")
        if weight.dim() == 2 and chosen(module):
            parts, values[name] = quantize(weight)
            tensors = {f"{module}.{key}": part for key, part in parts.items()} | tensors  # a true bias stays
        else:
            tensors[name] = weight
    config = json.loads((source / "config.json").read_text())
    for place, content, more in ((folder, tensors, {"quantization_config": settings}), (folder / "plain", values, {})):
        place.mkdir(exist_ok=True)
        (place / "config.json").write_text(json.dumps(config | more))
        save_file({name: tensor.contiguous().clone() for name, tensor in content.items()}, place / "model.safetensors")
    return AutoModelForCausalLM.from_pretrained(folder / "plain", dtype=torch.float32).requires_grad_(False)


def compressed(format, targets=("Linear",), **weights):
    """A quantization_config of compressed-tensors, and its `quantize`."""
    scheme = QuantizationScheme(targets=list(targets), weights=(args := QuantizationArgs(**weights)))
    compressor = BaseCompressor.get_value_from_registry(format)

    def quantize(weight):
        rows, depth = weight.shape
        sizes = {"tensor": (rows, depth), "channel": (1, depth), "group": (1, args.group_size)}
        high, wide = sizes.get(weights["strategy"], args.block_structure)
        blocks = pad(weight, (0, -depth % wide, 0, -rows % high)).unflatten(1, (-1, wide)).unflatten(0, (-1, high))
        scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args)
        if weights["strategy"] == "tensor":
            scale, zero = scale.view(1), zero.view(1)
        state = {"weight": weight, "weight_scale": scale.bfloat16().float(), "weight_zero_point": zero}
        parts = compressor.compress(state, scheme)
        values = compressor.decompress(parts, scheme)["weight"].float()  # in fp32, which holds these products exactly
        scale = parts["weight_scale"]
        return parts | {"weight_scale": scale.bfloat16() if scale.is_floating_point() else scale}, values

    groups = {"group_0": json.loads(scheme.model_dump_json())}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups, "ignore": []}, quantize


def _words(codes, bits, axis):
    return pack_to_int32((codes - (1 << bits - 1)).to(torch.int8), bits, packed_dim=axis)


def random_words(method, bits, size, groups_of=None, **settings):
    """GPTQ or AWQ with random codes, for the shapes that their tools' files here lack. `groups_of` makes g_idx."""

    def quantize(weight):
        rows, depth = weight.shape
        groups = torch.arange(depth) // (size if size > 0 else depth)
        factors = (int(groups[-1]) + 1, rows)
        groups = groups_of(groups) if groups_of else groups
        codes, zeros = torch.randint(1 << bits, (depth, rows)), torch.randint(1, 1 << bits, factors)
        zeros = zeros if settings.get("zero_point", True) else torch.full(factors, 1 << bits - 1)
        scales = (torch.randn(factors) * 0.3 / (1 << bits)).half()
        values = ((codes - zeros[groups]) * scales[groups].float()).T
        if method == "gptq":
            parts = {"qweight": _words(codes, bits, 0), "qzeros": _words(zeros - 1, bits, 1), "g_idx": groups.int()}
            return parts | {"scales": scales, "bias": torch.zeros(rows).half()}, values
        evens_first = torch.arange(rows).view(-1, 16 // bits, 2).transpose(1, 2).flatten()
        parts = {"qweight": _words(codes[:, evens_first], bits, 1), "scales": scales}
        has_zeros = settings.get("zero_point", True)
        return parts | ({"qzeros": _words(zeros[:, evens_first], bits, 1)} if has_zeros else {}), values

    return {"quant_method": method, "bits": bits, "group_size": size, "desc_act": bool(groups_of), **settings}, quantize


def shuffled(groups):
    """The same for all inputs of one width."""
    return groups[torch.randperm(len(groups), generator=torch.Generator().manual_seed(0))]


def fp8_blocks(weight):
    scales = torch.rand(-(-len(weight) // 32), weight.shape[1] // 32) / 100
    codes = (weight * 200).to(torch.float8_e4m3fn)
    values = codes.float() * scales.kron(torch.ones(32, 32))[: len(weight)]
    return {"weight": codes, "weight_scale_inv": scales}, values


def save_mxfp4(folder, change=lambda tensors: tensors):
    """Random codes, and transformers' model with the values that it reads from them."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model = random_model(small_config("gpt_oss", num_hidden_layers=2, swiglu_limit=1.0))
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        count, depth, rows = tensors.pop(name).shape
        blocks = torch.randint(256, (count, rows, depth // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks.shape[:3], dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        model.get_parameter(name).copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
    save_file(change(tensors), folder / "model.safetensors")
    settings = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return model
