"""Holds a case's results to the float64 references, under the contract's tolerances."""

import math
from typing import Any

import torch

from atb_py.check.case import Case
from atb_py.check.interpreter import in_float64
from atb_py.graphs.inspection.precision import TOLERANCES
from atb_py.graphs.tracing import nesting
from atb_py.kernels.schedule import TORCH_DTYPES


def error(result: torch.Tensor, truth: torch.Tensor, *, exact: bool = False, quantized: bool = False) -> float:
    """The largest error, as a share of its tolerance: above 1 is a failure."""
    result = result.cpu()
    if result.shape != truth.shape:
        return math.inf
    if quantized and result.dtype == torch.int8 and result.numel():
        return float((result.int() - truth.int()).abs().max())
    rounded = truth.to(result.dtype)
    same = (result == rounded) | ((result != result) & (rounded != rounded))
    if exact or result.dtype not in TOLERANCES:
        return 0.0 if same.all() else math.inf
    shares = (result.to(truth.dtype) - truth).abs() / truth.abs().clamp(min=1) / TOLERANCES[result.dtype]
    shares = shares.masked_fill(same & ~rounded.isfinite(), 0).nan_to_num(math.inf, math.inf)
    return float(shares.max()) if shares.numel() else 0.0


def worst_error(case: Case) -> float:
    expected = in_float64(case.function, *case.tensors)
    results: list[Any] = []
    nesting.flatten(case.function(*case.tensors), results)
    if [result.dtype for result in results] != [TORCH_DTYPES[spec.dtype] for _, spec in expected]:
        return math.inf
    pairs = zip(results, expected, strict=True)
    return max(error(result, truth, exact=case.exact, quantized=case.quantized) for result, (truth, _) in pairs)
