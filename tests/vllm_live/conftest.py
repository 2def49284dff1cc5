"""These tests need vLLM, so `make test-vllm` runs them, in its own environment. All of it stays on loopback."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import openai
import pytest
import torch
import transformers

from atb_py.cli.serve import ENVIRONMENT

_PATIENCE = 900  # seconds
_PATH = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
_FOR_SERVERS = {**os.environ, "VLLM_SERVER_DEV_MODE": "1", "PYTHONPATH": _PATH}

# For the engines in this process. Servers get these from `atb serve`.
os.environ.update(ENVIRONMENT, VLLM_PLUGINS="atb", VLLM_ENABLE_V1_MULTIPROCESSING="0")


@contextmanager
def _server(folder, model, *flags, **variables):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [
        Path(sys.executable).with_name("atb"),
        "serve",
        model,
        "--port",
        port,
        "--served-model-name",
        "m",
        *flags,
    ]
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(
            list(map(str, command)),
            stdout=log,
            stderr=log,
            cwd=folder,
            env=_FOR_SERVERS | variables,
            start_new_session=True,
        )
    try:
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0, timeout=_PATIENCE)
        deadline = time.monotonic() + _PATIENCE
        while not _answers(client):
            assert process.poll() is None, (folder / "log").read_text()
            assert time.monotonic() < deadline, (folder / "log").read_text()
            time.sleep(1)
        yield client
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _answers(client):
    with suppress(openai.APIConnectionError):
        return client.models.list()


@pytest.fixture(scope="module")
def serve(tmp_path_factory):
    """Starts `atb serve MODEL *flags` until the module's end, and gives a client of it. The model is called m."""
    with ExitStack() as servers:

        def start(*arguments, **variables):
            return servers.enter_context(_server(tmp_path_factory.mktemp("server"), *arguments, **variables))

        yield start


@pytest.fixture
def random_model(tmp_path):
    """Saves a small model of a family, and gives its folder and the model."""

    def make(family, **options):
        sizes = {"vocab_size": 301, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 1, "max_position_embeddings": 128}
        config = transformers.AutoConfig.for_model(family, initializer_range=0.2, **sizes, **heads, **options)
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                parameter.data.normal_()
        model.save_pretrained(tmp_path)
        return str(tmp_path), model

    return make
