"""A program, and no module of the library: renders each line's template under limits, and answers with a line.

Past a limit it ends. A template's own errors are left for transformers to raise.
"""

import json
import re
import resource
import signal
import sys
import time
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any


def main(seconds: str, megabytes: str, *search_path: str) -> None:
    sys.path[:] = search_path
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    jinja.filters["tojson"] = _to_json
    jinja.globals.update(strftime_now=time.strftime, raise_exception=_refuse, documents=None)
    compiled = lru_cache(maxsize=16)(jinja.from_string)

    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    with suppress(ValueError):  # the limit is lower already
        resource.setrlimit(resource.RLIMIT_AS, (mapped + (int(megabytes) << 20),) * 2)
    for line in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, int(seconds))  # its signal ends the process, even within one long call
        try:
            template, variables = json.loads(line)
            # transformers' own tag marks text for training, and changes nothing in it.
            compiled(re.sub(r"(?<={%)([-+]?\s*(?:end)?)generation\b", r"\1with", template)).render(variables)
        except MemoryError:
            return
        except Exception:
            pass
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(flush=True)


def _refuse(message: str) -> None:
    raise ValueError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


if __name__ == "__main__":
    with suppress(MemoryError):
        main(*sys.argv[1:])
