"""Finds the scheme that a config names, and turns a checkpoint's tensors into its matrices."""

import reprlib
from collections.abc import Mapping
from typing import Any

import torch

from atb_py.errors import expect, naming
from atb_py.models.checkpoints.schemes.awq import Awq
from atb_py.models.checkpoints.schemes.compressed_tensors import CompressedTensors
from atb_py.models.checkpoints.schemes.fp8 import Fp8
from atb_py.models.checkpoints.schemes.gptq import Gptq
from atb_py.models.checkpoints.schemes.mxfp4 import Mxfp4
from atb_py.models.checkpoints.schemes.scheme import Parts, Scheme
from atb_py.models.stored import Stored, Tensors
from atb_py.ops.base.param import validating

METHODS: dict[str, type[Scheme]] = {
    "gptq": Gptq,
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "mxfp4": Mxfp4,
}


def scheme_of(config: Mapping[str, Any]) -> Scheme | None:
    if (raw := config.get("quantization_config")) is None:
        return None
    expect(isinstance(raw, Mapping), "quantization_config", "an object", reprlib.repr(raw))
    method = raw.get("quant_method")
    known = isinstance(method, str) and method in METHODS
    expect(known, "quantization_config.quant_method", f"one of {', '.join(METHODS)}", reprlib.repr(method))
    with validating("quantization_config"):
        return METHODS[method].model_validate(raw)


def stored_tensors(config: Mapping[str, Any], weights: Mapping[str, Any]) -> Tensors:
    """A quantized matrix is one tensor here, whatever it is made of."""
    if not isinstance(weights, Tensors):
        for name, given in weights.items():
            expect(isinstance(given, torch.Tensor), name, "a tensor", type(given).__name__)
        weights = Tensors({name: Stored(tuple(t.shape), t.dtype, t.detach) for name, t in weights.items()})
    scheme = scheme_of(config)
    return _with_matrices(scheme, weights) if scheme else weights


def _with_matrices(scheme: Scheme, tensors: Mapping[str, Stored]) -> Tensors:
    """The tensors of each quantized matrix give way to one."""
    modules: dict[str, Parts] = {}
    for name, stored in tensors.items():
        module, _, last = name.rpartition(".")
        modules.setdefault(module, Parts())[last] = stored
    for module, parts in modules.items():
        with naming(module):
            for name, matrix in scheme.matrices(module, parts).items():
                expect(name not in parts, name, "either floats or codes", "both")
                parts[name] = matrix
    return Tensors({f"{m}.{last}".lstrip("."): part for m, parts in modules.items() for last, part in parts.items()})
