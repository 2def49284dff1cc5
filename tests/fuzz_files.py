"""Loads damaged models for a while, under limits of time and memory, and prints each kind of failure once.

python tests/fuzz_files.py SECONDS [READER...]     so much processor time for each reader; by default for all
python tests/fuzz_files.py READER SEED             one case again, with its traceback

Every tensor that is read ends at a page which may not be touched, so a stray read ends the process. The last seed is
then in the file that the first line names.
"""

import ctypes
import mmap
import random
import re
import resource
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

import torch
import transformers

sys.path.insert(0, str(Path(__file__).with_name("support")))

from atb_py.models.checkpoints import files, safetensors_files
from atb_py.models.checkpoints.gguf import model

from damaged_models import NAMES, Readers

SECONDS, GIGABYTES = 10, 2  # for a case, and beyond the imports


class TooSlow(BaseException):
    pass


def too_slow(*_):
    raise TooSlow


def guarded(*arguments, **options):
    data, page = files.mapped(*arguments, **options), mmap.PAGESIZE
    size = len(data) + -len(data) % page
    pages = torch.frombuffer(mapping := mmap.mmap(-1, size + page), dtype=torch.uint8)
    ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages[size:].data_ptr()), ctypes.c_size_t(page), 0)
    if not len(data):
        return data
    return torch.frombuffer(mapping, dtype=torch.uint8, count=len(data), offset=size - len(data)).copy_(data)


def fuzz(readers, name, seconds, log):
    counts, end = Counter(), time.process_time() + seconds
    while time.process_time() < end:
        log.write_text(f"{name} {(seed := random.SystemRandom().randrange(10**9))}")
        signal.setitimer(signal.ITIMER_PROF, SECONDS)
        try:
            outcome = "refused" if readers.outcome(name, random.Random(seed)) else "loaded"
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # a panic of Rust's is no Exception
            own = [
                frame for frame in traceback.extract_tb(error.__traceback__) if "site-packages" not in frame.filename
            ]
            place = own[-1 - isinstance(error, TooSlow)]
            words = re.sub(r"\S*[\d/]\S*", "", str(error))[:30]
            outcome = f"{type(error).__name__} in {place.name}: {words!a}"
            if outcome not in counts:
                print(f"{name} {seed}: {type(error).__name__} in {place.name}: {str(error)[:250]!a}", flush=True)
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
        counts[outcome] += 1
    failed = counts.total() - counts["loaded"] - counts["refused"]
    print(f"{name}: {counts['loaded']} loaded, {counts['refused']} refused, {failed} failed", flush=True)
    return failed


def main(first, *rest):
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    safetensors_files.mapped = model.mapped = guarded
    signal.signal(signal.SIGPROF, too_slow)
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE
    resource.setrlimit(resource.RLIMIT_AS, (mapped + (GIGABYTES << 30),) * 2)
    with tempfile.TemporaryDirectory() as root:
        readers = Readers(Path(root))
        if first in NAMES:
            return print(readers.outcome(first, random.Random(int(*rest))) or "loaded")
        print(log := Path(root, "last seed"), flush=True)
        return int(sum([fuzz(readers, name, float(first), log) for name in rest or NAMES]) > 0)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
