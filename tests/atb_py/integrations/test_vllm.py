"""What of the plug-in can be tested without vLLM. tests/vllm_live has the rest."""

import os
from importlib import metadata
from types import SimpleNamespace

import pytest
import torch
from typer.testing import CliRunner

import atb_py as atb
from atb_py.cli import app
from atb_py.integrations import vllm

from gguf_files import save_gguf, vocabulary_of


@pytest.fixture
def installed(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)
    return lambda version: monkeypatch.setattr(metadata, "version", lambda _: version)


@pytest.mark.parametrize("plugins", [None, "", "other,atbx"])
def test_the_entry_points_do_nothing_unless_chosen(monkeypatch, installed, plugins):
    installed("0.1.0")
    monkeypatch.delenv("VLLM_PLUGINS", raising=False)
    if plugins is not None:
        monkeypatch.setenv("VLLM_PLUGINS", plugins)
    points = [p for p in metadata.distribution("atb-py").entry_points if p.group.startswith("vllm.")]
    assert [(point.name, point.load()()) for point in points] == [("atb", None)] * 2


def test_another_version_is_refused(monkeypatch, installed):
    installed("0.36.0")
    monkeypatch.setenv("VLLM_PLUGINS", "other,atb")
    with pytest.raises(atb.AtbError, match=rf"expected version {vllm.VERSION}.*got 0\.36\.0"):
        vllm.register()


@pytest.mark.parametrize(("kind", "needed"), [("cuda", "CUDA build"), ("npu", "vllm-ascend")])
def test_an_accelerator_needs_its_own_vllm(monkeypatch, installed, kind, needed):
    installed(vllm.VERSION)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: SimpleNamespace(type=kind))
    with pytest.raises(atb.AtbError, match=f"needs .*{needed}"):
        vllm.check_environment()


def test_on_ascend_its_platform_serves_with_our_model(monkeypatch, installed):
    installed(vllm.VERSION)
    launched, names = [], {"ascend": "register", "ascend_model": "register_model"}
    points = [metadata.EntryPoint(name, f"vllm_ascend:{to}", "vllm.platform_plugins") for name, to in names.items()]
    monkeypatch.setattr(metadata, "entry_points", metadata.EntryPoints(points).select)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: SimpleNamespace(type="npu"))
    monkeypatch.setattr(os, "execve", lambda *launch: launched.extend(launch))
    assert CliRunner().invoke(app, ["serve", "model"], env={"VLLM_PLUGINS": None}).exit_code == 0
    assert launched[-1]["VLLM_PLUGINS"] == "atb,ascend"
    monkeypatch.setenv("VLLM_PLUGINS", "atb,ascend")
    assert vllm.platform() is None


def test_serve_stays_on_loopback_and_lets_the_users_flags_come_last(monkeypatch, installed):
    installed(f"{vllm.VERSION}+empty")
    launched = []
    monkeypatch.setattr(os, "execve", lambda _, *launch: launched.extend(launch))
    environment = {"VLLM_PLUGINS": "other", "VLLM_HOST_IP": None, "GLOO_SOCKET_IFNAME": "lo0"}
    assert CliRunner().invoke(app, ["serve", "model", "--port", "1", "-tp", "2"], env=environment).exit_code == 0
    command, environment = launched
    assert command[command.index("serve") :][:4] == ["serve", "model", "--host", "127.0.0.1"]
    assert command[-4:] == ["--port", "1", "-tp", "2"]
    chosen = [environment[name] for name in ("VLLM_PLUGINS", "VLLM_HOST_IP", "GLOO_SOCKET_IFNAME")]
    assert chosen == ["atb,other", "127.0.0.1", "lo0"]


def test_serve_shows_vllm_a_folder_for_a_gguf_file(monkeypatch, installed, tiny, tmp_path):
    from huggingface_hub.utils import _cache_assets
    from transformers import AutoConfig, AutoTokenizer

    installed(vllm.VERSION)
    launched, path = [], tmp_path / "tiny.gguf"
    monkeypatch.setattr(os, "execve", lambda _, command, _environment: launched.extend(command))
    monkeypatch.setattr(_cache_assets, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    save_gguf(path, tiny[1], "F16", metadata=vocabulary_of(tiny[0], "gpt-2"))
    assert CliRunner().invoke(app, ["serve", str(path)]).exit_code == 0
    assert launched[-4:] == ["--served-model-name", str(path), "--additional-config.atb_gguf", str(path)]
    folder = launched[launched.index("serve") + 1]
    config, chat = AutoConfig.from_pretrained(folder), [{"role": "user", "content": "a b"}]
    assert (config.architectures, config.hidden_size, config.eos_token_id) == (["LlamaForCausalLM"], 72, [257])
    ours, theirs = (AutoTokenizer.from_pretrained(place).apply_chat_template(chat) for place in (folder, tiny[0]))
    assert ours.input_ids == theirs.input_ids
