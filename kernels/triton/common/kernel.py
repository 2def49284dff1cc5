"""What a kernel module declares: its functions, the fields that they read, and the launches that they can take."""

from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from atb_py.tiling.base.spec import FLOATS, TensorSpec
from atb_py.tiling.base.struct import TENSOR_WORDS, Tiling, fingerprint, layout

MAX_HEAD = 1024  # a tile holds whole heads


def offsets(struct: Any, names: str) -> Any:
    """Where these fields lie, in words. A module, as that is the one namespace that every Triton can read.

    >>> T = offsets(PadTiling, "x seq_len out")  # needs Triton
    """
    table, known = ModuleType(struct.__name__), {field.name: field for field in layout(struct)}
    for field in map(known.__getitem__, names.split()):
        setattr(table, field.name, field.offset)
        for i in range(field.capacity if field.type is TensorSpec else 0):
            setattr(table, f"{field.name}_{i}", field.offset + 1 + i * TENSOR_WORDS)
    return table


def floats(*specs: TensorSpec | None) -> bool:
    return all(spec.dtype in FLOATS for spec in specs if spec)


def whole_heads(*specs: TensorSpec | None, limit: int = MAX_HEAD) -> bool:
    """Whether these tensors hold floats, and a tile can hold their last axis whole.

    >>> KERNEL = Kernel(T, my_rope, accepts=lambda tiling: whole_heads(tiling.q, tiling.k))  # needs Triton
    """
    return floats(*specs) and all(spec.shape[-1] <= limit for spec in specs if spec)


@dataclass(frozen=True)
class Kernel:
    """Declares a module's Triton kernel: the fields of the tiling that it reads, its function, and what it accepts.

    >>> KERNEL = Kernel(offsets(PadTiling, "x seq_len out"), pad)  # needs Triton
    """

    fields: Any  # from `offsets`. A launch that sets any other field is in a mode that the kernel does not know
    run: Any  # for `blocks`: a Triton function, or else a plain function that makes one for a tiling
    accepts: Callable[[Any], bool] = lambda _: True
    finish: Any = None  # for `finish_blocks`
    cube: bool = False  # `run` multiplies matrices
    complex_as_floats: bool = False  # otherwise a complex64 comes as one int64, to be moved whole

    def supports(self, tiling: Tiling) -> bool:
        return tiling.sets_only(vars(self.fields)) and self.accepts(tiling)

    def functions(self, tiling: Tiling) -> list[Any]:
        functions = [self.run if hasattr(self.run, "arg_names") else self.run(tiling), *filter(None, [self.finish])]
        # Triton's cache on disk knows a function by its source, which does not show where the fields lie.
        for function in filter(_unstamped, functions):
            function.hash, function.stamped = f"{function.cache_key} {fingerprint(type(tiling))}", True
        return functions


def _unstamped(function: Any) -> bool:
    return hasattr(type(function), "cache_key") and not hasattr(function, "stamped")
