"""Stands in for vLLM's manager of LoRA adapters, which would replace layers that our model does not have."""

from collections.abc import Iterable
from itertools import groupby
from typing import Any

from vllm.lora.utils import get_adapter_absolute_path

from atb_py.models.checkpoints.adapters import find_adapter, read_adapter
from atb_py.models.families.lora import Adapter, LoraStack


class Adapters:
    """An adapter stays in memory until it is removed."""

    def __init__(self, model: Any) -> None:
        self._model, self._stack = model, LoraStack(model.decoder.device)
        self._by_id: dict[int, Adapter] = {}

    def add_adapter(self, request: Any) -> bool:
        if request.load_inplace or request.lora_int_id not in self._by_id:
            self._read(request)
        return True

    def _read(self, request: Any) -> None:
        folder, decoder = find_adapter(get_adapter_absolute_path(request.lora_path)), self._model.decoder
        self._by_id[request.lora_int_id] = read_adapter(folder, decoder._config, decoder._ranks, decoder._dtype)

    def remove_adapter(self, number: int) -> bool:
        return self._by_id.pop(number, None) is not None

    def pin_adapter(self, number: int) -> bool:
        return number in self._by_id

    def list_adapters(self) -> set[int]:
        return set(self._by_id)

    def remove_all_adapters(self) -> None:
        self._by_id.clear()

    def set_active_adapters(self, requests: Iterable[Any], mapping: Any) -> None:
        """Before each step. The mapping has each token's adapter, or 0."""
        for request in requests:
            if request.lora_int_id not in self._by_id:
                self._read(request)
        runs = [(self._by_id.get(number), len(list(run))) for number, run in groupby(mapping.index_mapping)]
        self._model.lora = self._stack.batch([adapter for adapter, _ in runs], [count for _, count in runs])
