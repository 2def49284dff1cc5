"""Real process groups, over gloo on loopback."""

import multiprocessing
import os
import pickle
import traceback
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

_PATIENCE = 600  # seconds; a hang fails the test


@pytest.fixture
def on_ranks(tmp_path_factory):
    """Runs `work(rank)` in forked ranks, and gives their results: None for a rank that ended its own process."""

    def run(size, work):
        folder = tmp_path_factory.mktemp("ranks")
        fork = multiprocessing.get_context("fork")
        ranks = [fork.Process(target=_rank, args=(folder, rank, size, work)) for rank in range(size)]
        try:
            for process in ranks:
                process.start()
            for process in ranks:
                process.join(_PATIENCE)
                assert not process.is_alive(), "a rank hangs"
        finally:
            for process in ranks:
                process.kill()
        assert not "".join(path.read_text() for path in folder.glob("*.error"))
        paths = [folder / f"{rank}.result" for rank in range(size)]
        return [pickle.loads(path.read_bytes()) if path.exists() else None for path in paths]

    return run


def _rank(folder, rank, size, work):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)  # torch's thread pool does not survive a fork
    try:
        store = f"file://{folder}/store"
        dist.init_process_group("gloo", store, timedelta(seconds=_PATIENCE), size, rank)
        (folder / f"{rank}.result").write_bytes(pickle.dumps(work(rank)))
    except BaseException:
        (folder / f"{rank}.error").write_text(f"rank {rank}: {traceback.format_exc()}")
