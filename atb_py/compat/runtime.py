"""torch_atb's profiler, and its setting for the workspace."""

from atb_py.errors import expect
from atb_py.graphs.running import run_times
from atb_py.kernels.cpu.memory import Arena
from atb_py.ops.base.param import ParamError


class Prof:
    """The times of an operation's latest calls, as torch_atb reports them.

    >>> trig = atb.Operation(atb.TrigParam())
    >>> results = trig.forward([ones(8)])
    >>> microseconds = atb.Prof.get_prof_stats().get_run_time_stats(trig.name)[-1]
    """

    @staticmethod
    def get_prof_stats() -> "Prof":
        """The record of times, which is always kept."""
        return Prof()

    def get_run_time_stats(self, name: str) -> list[int]:
        """The microseconds that each of this thread's last 1000 calls of `forward` took, for operations of that name.

        On an accelerator, that is the time to launch. On the CPU, it includes the kernels.
        """
        if not isinstance(name, str):
            raise ParamError(f"Prof: name: expected a string, got {name!r}")
        return [nanoseconds // 1000 for nanoseconds in run_times.of_thread.by_name.get(name, ())]


def set_buffer_size(size: int) -> None:
    """The least size, in bytes, of the workspaces that threads allocate on the CPU from now on. They grow on demand.

    >>> atb.set_buffer_size(100 << 20)  # as much as ATB starts with
    """
    if not isinstance(size, int):
        raise ParamError(f"set_buffer_size: size: expected an int, got {size!r}")
    expect(0 <= size < 2**63, "set_buffer_size: size", "from 0 to 2^63 - 1 bytes", size)
    Arena.least_size = size
