"""How fast the hardware reads memory, by loops that do nothing else."""

import ctypes
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from atb_py.bench.floors import filled
from atb_py.bench.timing import Trial, best, interleave, timed

_BEYOND_CACHES = 512 << 20
_STREAMS = (1, 2, 4, 8)
_PASSES = 8  # in a trial


def reading(peers: Path) -> Trial:
    """Seconds to read one byte, by the fastest loop. Until `make bench` has built its own, torch's sum stands in."""
    data = filled(_BEYOND_CACHES)
    readers: dict[str, Callable[[], object]] = {"torch": data.sum}
    if (library := peers / "read_loop.so").exists():
        readers |= {f"{streams} streams": own_loop(library, data, streams) for streams in _STREAMS}
    # Chosen once, as the least of several noisy times in each round would be a bandwidth that no loop has.
    fastest = best(interleave({name: partial(timed, reader) for name, reader in readers.items()}, 5))
    return lambda: timed(readers[fastest], _PASSES) / data.nbytes


def own_loop(library: Path, data: torch.Tensor, streams: int) -> Callable[[], int]:
    """That of benchmarks/peers/read_loop.cpp, which gives the sum of the data's 64-bit words."""
    read_words = ctypes.CDLL(str(library.absolute())).read_words
    read_words.argtypes = (ctypes.c_void_p, ctypes.c_int64, ctypes.c_int, ctypes.c_int)
    read_words.restype = ctypes.c_uint64
    return lambda: int(read_words(data.data_ptr(), data.nbytes // 8, torch.get_num_threads(), streams))
