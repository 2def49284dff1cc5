"""A multimodal rope deals its frequencies out to time, height and width. Text has one position for all three."""

from typing import Any

import torch
from torch import Tensor

from atb_py.models.families.traced.copies import copies
from atb_py.models.families.traced.derived import Derived


def install(module: Any) -> dict[str, Derived]:
    if hasattr(module, "recomposition_frequencies") and copies(module, "qwen3_5", "Qwen3_5TextRotaryEmbedding"):
        module.recomposition_frequencies = _of_time
    return {}


def _of_time(tables: Tensor) -> Tensor:
    return torch.cat([tables[0], tables[0]], -1)
