"""Finds the installed packages that add operations. None is imported before the first plan needs it."""

import importlib
import importlib.util
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, TypeVar

from atb_py.errors import AtbError

_T = TypeVar("_T")


@dataclass(frozen=True)
class Extension:
    """A package whose parts lie where `atb new-op` puts them. Any part may be absent."""

    package: str
    distribution: str

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Whatever goes wrong within names the extension, as the user's call may have nothing to do with it."""
        try:
            yield
        except Exception as error:
            cause = str(error) if isinstance(error, AtbError) else f"{type(error).__name__}: {error}"
            advice = f"Install it again, or remove it with `pip uninstall {self.distribution}`"
            raise AtbError(f"the extension {self.package} cannot be loaded: {cause}. {advice}") from error

    def folders(self) -> list[Path]:
        """An editable install has two: one of sources, and one of what was built."""
        return [Path(folder) for folder in importlib.import_module(self.package).__path__]

    def members(self, module: str = "") -> list[Any]:
        """The globals of the package, or of this module in it."""
        name = f"{self.package}.{module}" if module else self.package
        with self.blamed():
            if module and not importlib.util.find_spec(name):
                return []
            return list(vars(importlib.import_module(name)).values())


@cache
def installed() -> list[Extension]:
    """By name, so that their rules run in one order on every machine."""
    points = entry_points(group="atb_py.extensions")
    owners = {point.module: point.dist.name if point.dist else point.module for point in points}
    return [Extension(*pair) for pair in sorted(owners.items())]


def with_their_kernels(own: Mapping[str, _T], find: Callable[[Extension], Mapping[str, _T]]) -> dict[str, _T]:
    """The library's kernels by name, and those that `find` gives for each extension."""
    kernels = dict(own)
    for extension in installed():
        with extension.blamed():
            found = find(extension)
            if taken := found.keys() & kernels.keys():
                raise AtbError(f"there is already a kernel named {min(taken)}")
        kernels |= found
    return kernels
