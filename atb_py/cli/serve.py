"""`atb serve`."""

import argparse
import os
import sys

import typer

from atb_py.cli.loading import Model, Precision, Quantize
from atb_py.errors import expect
from atb_py.integrations import vllm
from atb_py.integrations.vllm.gguf_folder import folder_for
from atb_py.kernels.packing import bits_of
from atb_py.models.checkpoints.gguf.model import GgufModel
from atb_py.models.checkpoints.sources import find_gguf

# Each yields to the user's own setting.
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",  # or vLLM finds its address by connecting a socket to a public one
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # binding sets a core aside for each worker's scheduler
    "OMP_WAIT_POLICY": "passive",  # between steps, a spinning thread would keep its core from the API server
}
_FLAGS = ("--host", "127.0.0.1", "--config-format", "hf")


def serve(context: typer.Context, model: Model, quantize: Quantize = None, precision: Precision = "fast") -> None:
    """Serve a model over the OpenAI API, on 127.0.0.1. Flags after the model go to `vllm serve`."""
    expect(not model.startswith("-"), "model", "its name before vLLM's flags", model)
    bits_of(quantize)
    expect(precision in ("fast", "exact"), "--precision", "fast or exact", repr(precision))
    vllm.check_environment()
    model, *given = _for_vllm(model, context.args)
    flags = [*_FLAGS, *given]
    if quantize:
        flags += [f"--additional-config.{vllm.QUANTIZE}", quantize]
    if precision != "fast":
        flags += [f"--additional-config.{vllm.PRECISION}", precision]
    plugins = ",".join(filter(None, [vllm.NAME, *vllm.ascend_plug_ins(), os.environ.get("VLLM_PLUGINS")]))
    environment = {**ENVIRONMENT, **os.environ, "VLLM_PLUGINS": plugins}
    # With this set to cpu, vLLM would not look for a platform plug-in.
    environment.pop("VLLM_TARGET_DEVICE", None)
    command = [sys.executable, "-P", "-m", "vllm.entrypoints.cli.main", "serve", model, *flags]
    os.execve(sys.executable, command, environment)


def _for_vllm(model: str, flags: list[str]) -> list[str]:
    """The model, and then the flags. A GGUF file is fetched here, and so its revision is ours to read."""
    parser = argparse.ArgumentParser(prog="atb serve", add_help=False, allow_abbrev=False)
    parser.add_argument("--revision")
    known, others = parser.parse_known_args(flags)
    if not (path := find_gguf(model, known.revision)):
        return [model, *flags]
    folder = folder_for(GgufModel(path))
    return [str(folder), "--served-model-name", model, f"--additional-config.{vllm.GGUF}", str(path), *others]
