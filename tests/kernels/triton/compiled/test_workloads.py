"""What the compiled workloads cover, and how they are launched."""

import pytest

from atb_py.kernels.triton import NAMES

from model_launches import CUDA_KERNELS, WORKLOADS, calls
from simulated import ON_ASCEND, PLATFORM


def test_every_kernel_is_among_the_compiled():
    launched = {call.function.__name__ for workload in WORKLOADS.values() for call in calls(*workload)}
    assert launched & NAMES == NAMES - (CUDA_KERNELS if ON_ASCEND else set())


@pytest.mark.skipif(not ON_ASCEND, reason="CUDA schedules its own programs")
def test_ascend_runs_at_most_one_program_on_each_core():
    for call in (call for workload in WORKLOADS.values() for call in calls(*workload)):
        multiplies = call.function.__name__ in ("attention", "rope_matrix")
        assert call.programs <= (PLATFORM.cube_cores if multiplies else PLATFORM.cores)
