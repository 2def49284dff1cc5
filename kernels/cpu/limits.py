"""How much memory this process may take: the machine's, unless a cgroup or a resource limit allows less."""

import os
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_PROCESS = Path("/proc/self")
_CGROUPS = Path("/sys/fs/cgroup")


def memory_size() -> int:
    page = os.sysconf("SC_PAGE_SIZE")
    limits = [page * os.sysconf("SC_PHYS_PAGES"), *_cgroup_limits(), *_address_room(page)]
    return max(min(limits), 0)


def _cgroup_limits() -> Iterator[int]:
    """Those of the process's group and of all above it. In a container only the topmost may be in sight."""
    listing = _PROCESS / "cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, group = line.split(":", 2)
        name = "memory.limit_in_bytes" if controllers else "memory.max"  # the first and the second version
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            with suppress(OSError, ValueError):  # another controller's, or "max"
                yield int((_CGROUPS / controllers / folder / name).read_text())


def _address_room(page: int) -> Iterator[int]:
    """These limits count what is mapped, even if it is never touched."""
    for kind, field in ((resource.RLIMIT_AS, 0), (resource.RLIMIT_DATA, 5)):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            yield limit - page * int((_PROCESS / "statm").read_text().split()[field])
