"""Lists and dicts, treated alike."""

from collections.abc import Mapping
from typing import Any


def items_of(container: Any) -> list[Any]:
    return list(container.values() if isinstance(container, Mapping) else container)


def shallow(container: Any) -> Any:
    return dict(container) if isinstance(container, Mapping) else list(container)


def refill(container: Any, content: Any) -> None:
    container.clear()
    container.extend(content) if isinstance(container, list) else container.update(content)


def differs(container: Any, before: Any) -> bool:
    keys = isinstance(before, dict) and list(container) != list(before)
    return keys or list(map(id, items_of(container))) != list(map(id, items_of(before)))
