"""Triton's real compiler and its real launch path, for an H100, down to a driver that only takes notes."""

from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget

from atb_py.kernels.accelerator import launching
from atb_py.tiling.accelerator import H100


def install(monkeypatch, note):
    """Each launch is a call of note(kernel, grid, arguments)."""

    def launcher(_source, _metadata):
        return lambda x, y, z, _stream, kernel, _packed, _about, _enter, _exit, *rest: note(kernel, (x, y, z), rest)

    utils = SimpleNamespace(
        get_device_properties=lambda _: {"max_shared_mem": H100.local_bytes},
        load_binary=lambda name, binary, *_: (name, (name, hash(binary)), 0, 0, 1024),
    )
    # Triton keeps its kernels by device, and with them their launchers.
    device = object()
    driver = SimpleNamespace(
        get_current_device=lambda: device,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        launcher_cls=launcher,
        utils=utils,
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    triton.compiler.CompiledKernel.__del__ = lambda _: None  # it would ask the real driver to unload the kernel
    monkeypatch.setattr(launching, "_compiled", {})
