"""LoRA adapters, as PEFT saves them."""

import math
import os
import re
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import BaseModel, ConfigDict, FiniteFloat, PositiveInt

from atb_py.errors import AtbError, expect, naming
from atb_py.models.checkpoints.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, is_name, read_json
from atb_py.models.checkpoints.hub import Name, find_folder, is_local
from atb_py.models.checkpoints.patterns import Pattern, matches
from atb_py.models.checkpoints.safetensors_files import read_tensors
from atb_py.models.checkpoints.sources import Source, find_source
from atb_py.models.families.definition import Definition
from atb_py.models.families.lora import Adapter
from atb_py.models.stored import Tensors
from atb_py.ops.base.param import validating
from atb_py.ops.collectives.collective import Ranks

MAX_RANK = 1024

# Variants that compute something else from the same two matrices. Those that have further tensors show by them.
_VARIANTS = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "target_parameters",
)
_KEEPS_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal")  # other initializations rewrite its weights
_SUPPORTED = "projection of attention or of a dense MLP"
_MATRIX = re.compile(r"(.+\.\d+\..+)\.lora_([AB])\.weight")


class _Config(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    peft_type: Literal["LORA"]
    r: PositiveInt = 8
    lora_alpha: FiniteFloat = 8
    use_rslora: bool | None = False
    rank_pattern: dict[Pattern, PositiveInt] | None = None
    alpha_pattern: dict[Pattern, FiniteFloat] | None = None
    target_modules: list[str] | Pattern | None = None
    exclude_modules: list[str] | Pattern | None = None
    layers_to_transform: list[int] | int | None = None

    def targets(self, module: str) -> bool:
        """As in PEFT, a saved module counts only while the config selects it. A pattern or a full name has its way."""
        wanted, layers = self.target_modules, self.layers_to_transform
        if _selects(self.exclude_modules or [], module):
            return False
        if not isinstance(wanted, list):
            return wanted is None or wanted == "all-linear" or _selects(wanted, module)
        layer = next(int(part) for part in module.split(".") if part.isdecimal())
        in_layers = layer in layers if isinstance(layers, list) and layers else layers in (None, [], layer)
        return module in wanted or (in_layers and _selects(wanted, module))

    def rank(self, module: str) -> int:
        return int(_override(self.rank_pattern, module, self.r))

    def scale(self, module: str) -> float:
        rank = self.rank(module)
        return _override(self.alpha_pattern, module, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)


def _selects(names: list[str] | Pattern, module: str) -> bool:
    if isinstance(names, list):
        return any(f".{module}".endswith(f".{name}") for name in names)
    return matches(names, module, whole=True)


def _override(patterns: Mapping[Pattern, float] | None, module: str, default: float) -> float:
    """The first pattern that matches the end of the module's name, from a dot on."""
    starts = [0, *(dot.end() for dot in re.finditer(r"\.", module))]
    for pattern, value in (patterns or {}).items():
        if any(matches(pattern, module, whole=True, start=start) for start in starts):
            return value
    return default


def has_adapter(folder: Path) -> bool:
    return os.path.lexists(folder / ADAPTER_CONFIG)


def find_base(folder: Path) -> tuple[Name, Source] | None:
    """The name and the files of the model that an adapter is for, if this folder holds the adapter alone."""
    if not has_adapter(folder) or (folder / "config.json").exists():
        return None
    config = read_json(folder / ADAPTER_CONFIG)
    name: Any = config.get("base_model_name_or_path")
    with naming(str(folder / ADAPTER_CONFIG)):
        expect(is_name(name), "base_model_name_or_path", "a hub name or a folder", reprlib.repr(name))
        revision = None if is_local(name) else config.get("revision")
        return name, find_source(name, revision, argument="base_model_name_or_path")


def find_adapter(name: Name) -> Path:
    folder = find_folder(name, argument="lora")
    expect(has_adapter(folder), "lora", f"a PEFT folder, with {ADAPTER_CONFIG}", folder)
    return folder


def identify(folder: Path) -> bytes:
    """Changes when the adapter is saved again."""
    states = [path.stat() for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS) if (path := folder / name).exists()]
    return repr([(state.st_dev, state.st_ino, state.st_size, state.st_ctime_ns) for state in states]).encode()


def read_adapter(folder: Path, model: Definition, ranks: Ranks, dtype: torch.dtype) -> Adapter:
    """This rank's share of it, in the dtype of the model's weights."""
    identity, config = identify(folder), _read_config(folder / ADAPTER_CONFIG)
    if not (folder / ADAPTER_WEIGHTS).exists():
        raise AtbError(f"{folder}: has no {ADAPTER_WEIGHTS}; pickles (.bin, .pt) are never loaded")
    tensors, matrices = read_tensors([folder / ADAPTER_WEIGHTS], {}), {}
    with naming(str(folder / ADAPTER_WEIGHTS)):
        for module, names in _by_module(tensors, config, model).items():
            if module not in model.projections:
                raise AtbError(f"adapts {module}, which the model does not have, or has as no {_SUPPORTED}")
            (outputs, inputs), rank = model.projections[module], config.rank(module)
            expect(rank <= MAX_RANK, module, f"a rank of at most {MAX_RANK}", reprlib.repr(rank))
            a = _matrix(tensors, names.get("A"), f"{module}.lora_A", (rank, inputs))
            b = _matrix(tensors, names.get("B"), f"{module}.lora_B", (outputs, rank)) * config.scale(module)
            finite = all(matrix.to(dtype).isfinite().all() for matrix in (a, b))
            expect(finite, module, f"values that are finite in {dtype}, with lora_alpha's scale", "others")
            a, b = model.cut_factors(ranks, module, a, b)
            matrices[module] = (a.to(dtype, copy=True), b.to(dtype))
        expect(matrices, "tensors", f"those of at least one projection that {ADAPTER_CONFIG} selects", "none")
    return Adapter(matrices, identity)


def _read_config(path: Path) -> _Config:
    raw = read_json(path)
    with validating(str(path)):
        config = _Config(**raw)
    refused: dict[str, Any] = {name: raw[name] for name in _VARIANTS if raw.get(name)}
    if raw.get("init_lora_weights") not in _KEEPS_THE_BASE:
        refused["init_lora_weights"] = raw["init_lora_weights"]
    for name, value in refused.items():
        raise AtbError(f"{path}: {name}: {reprlib.repr(value)} is not supported; merge the adapter into its model")
    return config


def _by_module(tensors: Tensors, config: _Config, model: Definition) -> dict[str, dict[str, str]]:
    modules: dict[str, dict[str, str]] = {}
    for name in tensors:
        key = name.removeprefix("base_model.model.")
        if not (match := _MATRIX.fullmatch(key)):
            raise AtbError(f"has {name}, but only LoRA on a {_SUPPORTED} is supported")
        if config.targets(match[1]):
            module = model.standard_name(f"{match[1]}.weight").removesuffix(".weight")
            if (other := modules.setdefault(module, {}).setdefault(match[2], name)) != name:
                raise AtbError(f"has one tensor twice, as {other} and as {name}")
    return modules


def _matrix(tensors: Tensors, name: str | None, role: str, shape: tuple[int, int]) -> torch.Tensor:
    if name is None:
        raise AtbError(f"has no tensor for {role}")
    found, form = tensors[name].shape, tensors[name].form
    expect(found == shape, name, f"shape {list(shape)}, by the model and {ADAPTER_CONFIG}", list(found))
    expect(tensors[name].is_plain, name, "floats of 16 bits or more", form)
    return tensors[name].tensor().float()
