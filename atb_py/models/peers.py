"""The processes that run one model between them: finding them, and keeping them in step."""

import atexit
import os
import zlib
from datetime import timedelta

import torch
import torch.distributed as dist

from atb_py.errors import AtbError, expect
from atb_py.kernels.backend import Backend
from atb_py.models.families.definition import Definition
from atb_py.ops.collectives.collective import Ranks

_TIMEOUT = timedelta(minutes=5)  # long enough for a slower rank to read its weights


def join(model: Definition, tensor_parallel: int | dist.ProcessGroup, backend: Backend) -> Ranks:
    """A number stands for the default group. If there is none yet, it is made from torchrun's environment."""
    if isinstance(tensor_parallel, dist.ProcessGroup):
        model.check_split(tensor_parallel.size())
        return Ranks.of(tensor_parallel)
    expect(type(tensor_parallel) is int, "tensor_parallel", "an int or a process group", repr(tensor_parallel))
    model.check_split(tensor_parallel)
    if tensor_parallel == 1:
        return Ranks()
    processes = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))
    if processes != tensor_parallel:
        command = f"torchrun --nproc-per-node {tensor_parallel}"
        raise AtbError(f"tensor_parallel: needs {tensor_parallel} processes, as `{command}` starts, got {processes}")
    if not dist.is_initialized():
        backend.claim(int(os.environ.get("LOCAL_RANK", 0)))
        dist.init_process_group(backend.collectives, timeout=_TIMEOUT)
        atexit.register(_leave, os.getpid())
    return Ranks.of(None)


def _leave(process: int) -> None:
    """A thread of the group that lets go of a tensor while Python shuts down would abort the process."""
    if process == os.getpid() and dist.is_initialized():
        dist.destroy_process_group()


def poll(ranks: Ranks, device: torch.device, number: int) -> list[int]:
    """Every rank's number."""
    return ranks.gather(torch.tensor(number, device=device)).tolist() if ranks.size > 1 else [number]


def mark_of(work: object) -> int:
    """A number that stands for it, and fits int32."""
    return zlib.crc32(repr(work).encode()) >> 1


def expect_same(marks: list[int]) -> None:
    """Ranks that add up the partial results of different tokens would all be wrong, and none would know."""
    if len(set(marks)) > 1:
        raise AtbError("the ranks were given different tokens; each must make the same calls, in the same order")
