"""huggingface_hub's own client, against a stand-in for the hub on loopback."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest
from huggingface_hub import constants

import atb_py as atb

from adapters import save_adapter

MAIN, OTHER = "1" * 40, "2" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        commit = OTHER if "/other" in path or OTHER in path else MAIN
        files = {file.name: file.read_bytes() for file in self.server.folders[commit].iterdir()}
        tags = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        name = path.partition("/resolve/")[2].partition("/")[2]
        if "/tree/" in path:  # as on some mirrors
            body = b""
        elif path.startswith("/api/models/me/tiny"):
            body = json.dumps({"id": "me/tiny", "sha": commit, "siblings": [{"rfilename": n} for n in files]}).encode()
        else:
            body = files.get(name, b"")
        self.send_response(200 if body else 404)
        self.send_header("X-Repo-Commit", commit)
        self.send_header("Content-Length", str(len(body)))
        missing = "EntryNotFound" if "me/tiny" in path else "RepoNotFound"
        self.send_header(*(("ETag", f'"{tags.get(name, commit)}"') if body else ("X-Error-Code", missing)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    """Serves the folder as me/tiny, and tmp_path/other as its branch `other`. Gives the names of the cached files."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folders, url = {MAIN: folder, OTHER: tmp_path / "other"}, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        for name, value in {"OFFLINE": False, "DISABLE_TELEMETRY": True, "DISABLE_IMPLICIT_TOKEN": True}.items():
            monkeypatch.setattr(constants, f"HF_HUB_{name}", value)
        yield lambda: {path.name for path in (tmp_path / "cache").glob("*/snapshots/*/*")}
        server.shutdown()


def answer(model, **options):
    return atb.LLM(model, **options).chat("a", max_new_tokens=4, logprobs=0)


def test_it_takes_the_files_that_the_index_names_and_no_others(tiny, folder, hub):
    index = folder / "model.safetensors.index.json"
    index.write_text(index.read_text().replace("model-0", "weights[1]-0"))
    for path in folder.glob("model-0*"):
        path.rename(folder / path.name.replace("model", "weights[1]"))
    wanted = {path.name for path in folder.iterdir()}
    for name in ("pytorch_model.bin", "custom.py", "model.fp16.safetensors"):
        (folder / name).write_text("unwanted")
    assert answer("me/tiny") == answer(tiny[0])
    assert hub() == wanted


def test_a_partial_cache_is_completed_and_then_needs_no_network(tiny, hub, monkeypatch):
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors.index.json"):
        huggingface_hub.hf_hub_download("me/tiny", name)
    online = answer("me/tiny")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert online == answer("me/tiny") == answer(tiny[0])


def test_a_revision_with_an_adapter_beside_it(tiny, folder, hub, tmp_path):
    other, _ = save_adapter(shutil.copytree(folder, tmp_path / "other"), tiny[1])
    assert answer("me/tiny", revision="other") == answer(other) != answer("me/tiny")


def test_an_adapter_alone_brings_the_revision_of_its_base_model(tiny, folder, hub, tmp_path):
    other = shutil.copytree(folder, tmp_path / "other")
    (folder / "config.json").write_text("the main branch will not do")
    lora, _ = save_adapter(tmp_path / "lora", tiny[1], base_model_name_or_path="me/tiny", revision="other")
    assert answer(lora) == atb.LLM(other).chat("a", max_new_tokens=4, logprobs=0, lora=lora)


def test_an_adapter_from_the_hub(tiny, folder, hub):
    shutil.rmtree(folder)
    save_adapter(folder, tiny[1])
    llm = atb.LLM(tiny[0])
    assert llm.logits("a", lora="me/tiny").equal(llm.logits("a", lora=folder))


def test_an_unsupported_model_is_refused_before_its_weights_are_downloaded(folder, hub):
    (folder / "config.json").write_text(json.dumps({"model_type": "gpt2"}))
    with pytest.raises(atb.AtbError, match="gpt2"):
        atb.LLM("me/tiny")
    assert not [name for name in hub() if name.endswith(".safetensors")]


def test_a_mistyped_name(hub):
    with pytest.raises(atb.AtbError, match="me/tyni: not a folder here, and not to be had from the hub"):
        atb.LLM("me/tyni")
