"""A checkpoint's tensors as the skeleton's weights, by transformers' own rules for each family. Nothing is read."""

import copy
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from atb_py.errors import AtbError, expect, one_line
from atb_py.models.families.traced.skeleton import Skeleton
from atb_py.models.stored import Stored, Tensors, are_tied, is_idle, join, warn_of_left_out

_Pieces = dict[str, list[Stored]]  # by the converter's pattern that they matched


class Spelling:
    """Older files call many tensors otherwise than the model does, and hold each expert's matrices apart."""

    def __init__(self, skeleton: Skeleton) -> None:
        self._model, self._saved = skeleton.model, skeleton.saved
        rules = get_model_conversion_mapping(self._model)
        self._renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]

    def renamed(self, name: str) -> tuple[str, str | None]:
        """The model's name, and the pattern of the converter that it needs, if any."""
        rename = partial(loading.rename_source_key, name)
        new, pattern = rename(self._renamings, self._converters, self._model.base_model_prefix, self._saved)
        return (name, None) if new not in self._saved and name in self._saved else (new, pattern)

    def converted(self, tensors: Tensors) -> Tensors:
        found, groups, spelled = Tensors(), dict[str, _Pieces](), dict[str, str]()
        for name in sorted(tensors, key=loading.dot_natural_key):
            new, pattern = self.renamed(name)
            if new not in self._saved and is_idle(name, tensors):  # asked here, before experts' matrices are joined
                continue
            if pattern is not None and new in self._saved:
                groups.setdefault(new, {}).setdefault(pattern, []).append(tensors[name])
            elif pattern is not None:
                found[name] = tensors[name]
            elif spelled.setdefault(new, name) != name:
                raise AtbError(f"the checkpoint has one tensor twice, as {spelled[new]} and as {name}")
            else:
                found[new] = tensors[name]
        for name, pieces in groups.items():
            expect(name not in found, name, "one tensor or its pieces", "both")
            converter = next(rule for rule in self._converters if pieces.keys() <= set(rule.source_patterns))
            found |= self._convert(name, converter, pieces)
        return found

    def _convert(self, name: str, converter: Any, pieces: _Pieces) -> dict[str, Stored]:
        if _stacks_rows(converter, pieces):
            return {name: _stacked(name, [pieces.get(pattern, []) for pattern in converter.source_patterns])}

        def run(read: Callable[[Stored], torch.Tensor]) -> dict[str, torch.Tensor]:
            own = copy.deepcopy(converter)
            own.collected_tensors.update({key: [partial(read, x) for x in some] for key, some in pieces.items()})
            results = own.convert(name, model=self._model, config=self._model.config)
            return {key: value[0] if isinstance(value, list) else value for key, value in results.items()}

        def stored(key: str, meta: torch.Tensor) -> Stored:
            return Stored(tuple(meta.shape), meta.dtype, lambda: run(Stored.tensor)[key], widened=reason)

        coded = any(x.is_quantized for some in pieces.values() for x in some)
        reason = "transformers rearranges them" if coded else ""
        try:
            return {key: stored(key, meta) for key, meta in run(_as_meta).items()}
        except (RuntimeError, ValueError, KeyError, IndexError) as error:
            raise AtbError(f"the checkpoint's pieces of {name} do not fit together: {one_line(error)}") from None


def _as_meta(stored: Stored) -> torch.Tensor:
    dtype = stored.form if isinstance(stored.form, torch.dtype) else torch.float32
    return torch.empty(stored.shape, dtype=dtype, device="meta")


def _stacks_rows(converter: Any, pieces: _Pieces) -> bool:
    """As for most experts. That can be done to codes too, and in one copy."""
    steps = [(type(step), getattr(step, "dim", None)) for step in converter.operations]
    plain = [(loading.MergeModulelist, 0), (loading.Concatenate, 1)][: len(converter.source_patterns)]
    return steps == plain and all(len(x.shape) == 2 for some in pieces.values() for x in some)


def _stacked(name: str, kinds: Sequence[Sequence[Stored]]) -> Stored:
    counts, shapes = {len(some) for some in kinds}, {x.shape for some in kinds for x in some}
    expect(len(counts) == 1, name, "as many of each matrix as there are experts", sorted(counts))
    expect(len(shapes) == 1, name, "experts' matrices of one shape", sorted(shapes))
    (rows, depth), experts = shapes.pop(), counts.pop()
    whole = join([x for own in zip(*kinds, strict=True) for x in own], 0)
    return whole.map_rows((experts, len(kinds) * rows, depth), lambda rows: rows.unflatten(0, (experts, -1)))


def needed_weights(skeleton: Skeleton, spelling: Spelling, names: Sequence[str], tensors: Tensors) -> Tensors:
    found = spelling.converted(tensors)
    _check_unused(skeleton, found, names)
    _tie(found, skeleton.model.all_tied_weights_keys)
    weights = Tensors()
    for name in names:
        derived = None if name in found else skeleton.derived.get(name)  # a GGUF file may hold it ready
        source = derived.source if derived else name
        if source not in found:
            raise AtbError(f"the checkpoint has no tensor {source}")
        _check(source, found[source], skeleton.weights[source])
        weights[name] = derived.make(found[source]) if derived else found[source]
        if weights[name].order is not None and type(_owner(skeleton.model, name)) is not torch.nn.Linear:
            weights[name] = weights[name].widen("only a projection's columns can be sorted")
    return weights


def _check(name: str, stored: Stored, meta: torch.Tensor) -> None:
    if meta.is_floating_point():
        stored.check(name, tuple(meta.shape))
    else:  # a table of indices
        expect(stored.shape == meta.shape, name, f"shape {list(meta.shape)}", list(stored.shape))


def _tie(found: Tensors, pairs: Mapping[str, str]) -> None:
    """Of two names for one tensor, safetensors saves either."""
    for copy_, original in pairs.items():
        if (one := found.get(original) or found.get(copy_)) and are_tied(found.get(copy_), found.get(original)):
            found[copy_] = found[original] = one


def _owner(model: Any, name: str) -> torch.nn.Module:
    module: torch.nn.Module = model.get_submodule(name.rpartition(".")[0])
    return module


def _check_unused(skeleton: Skeleton, found: Tensors, needed: Iterable[str]) -> None:
    """One within a module that runs means that the config describes another model. A further head does not."""
    model, others = skeleton.model, []
    ignored = [key for part in model.modules() for key in getattr(part, "_keys_to_ignore_on_load_unexpected", ()) or ()]
    buffers = {name for name, _ in model.named_buffers(remove_duplicate=False)}
    running = {_layer_of(name) for name in needed}
    stacks = {layer.rpartition(".")[0] for layer in running if layer[-1:].isdigit()}
    for name in sorted(found.keys() - skeleton.weights.keys() - buffers):
        if is_idle(name, found) or any(re.search(pattern, name) for pattern in ignored):
            continue
        if (layer := _layer_of(name)) in running:
            raise AtbError(f"the checkpoint has a tensor {name}, for which its config has no use")
        if layer.rpartition(".")[0] not in stacks:  # further layers predict further tokens, or have been cut off
            others.append(name)
    warn_of_left_out(others)


def _layer_of(name: str) -> str:
    """Or the module, outside the layers."""
    return match[0] if (match := re.match(r".*?\.\d+(?=\.)", name)) else name.rpartition(".")[0]
