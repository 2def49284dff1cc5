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
from gguf_files import save_gguf
from helpers import refused

MAIN, OTHER = "1" * 40, "2" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        commit = OTHER if "/other" in path or OTHER in path else MAIN
        root = self.server.folders[commit]
        files = {str(file.relative_to(root)): file.read_bytes() for file in root.rglob("*") if file.is_file()}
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
    (folder / "config.json").write_text(json.dumps({"model_type": "mamba"}))
    with pytest.raises(atb.AtbError, match="mamba"):
        atb.LLM("me/tiny")
    assert not [name for name in hub() if name.endswith(".safetensors")]


def test_a_mistyped_name(hub):
    with pytest.raises(atb.AtbError, match="me/tyni: not a folder here, and not to be had from the hub"):
        atb.LLM("me/tyni")


def test_a_quantization_that_we_lack_is_refused_before_its_weights_are_downloaded(edit_json, hub):
    edit_json(quantization_config={"quant_method": "gptq", "bits": 3})
    with refused("bits: Input should be 4 or 8, got 3"):
        atb.LLM("me/tiny")
    assert hub() == {"config.json"}


@pytest.fixture
def ggufs(save_model, folder):
    """The repository holds nothing but GGUF files."""
    shutil.rmtree(folder)
    (folder / "split").mkdir(parents=True)
    _, model = save_model("llama", hidden_size=96, intermediate_size=64)
    for name, kind in (("tiny-F16", "F16"), ("mmproj-F16", "F32"), ("tiny.BF16", "BF16"), ("big-BF16", "BF16")):
        save_gguf(folder / f"{name}.gguf", model, kind)
    save_gguf(folder / "split/tiny-Q4_0.gguf", model, "Q4_0", split_max_tensors=12)
    return model


@pytest.mark.parametrize(
    ("tag", "file", "cached"),
    [
        ("f16", "tiny-F16.gguf", "tiny-F16.gguf"),
        ("big-BF16.gguf", "big-BF16.gguf", "big-BF16.gguf"),
        ("Q4_0", "split/tiny-Q4_0-00001-of-00002.gguf", "split"),
    ],
)
def test_a_gguf_by_its_tag_and_then_without_a_network(ggufs, folder, hub, monkeypatch, tag, file, cached):
    wanted = atb.LLM(folder / file).logits([1, 2])
    assert atb.LLM(f"me/tiny:{tag}").logits([1, 2]).equal(wanted)
    assert hub() == {cached}
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert atb.LLM(f"me/tiny:{tag}").logits([1, 2]).equal(wanted)


def test_a_gguf_that_we_cannot_run_is_refused_by_its_header(ggufs, folder, hub):
    save_gguf(folder / "mamba.gguf", ggufs, metadata={"general.architecture": "mamba"})
    save_gguf(folder / "ints.gguf", ggufs, tensors={"output.weight": ggufs.lm_head.weight.int().numpy()})
    save_gguf(folder / "text.gguf", ggufs, metadata={"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "new"})
    (folder / "split/tiny-Q4_0-00002-of-00002.gguf").unlink()
    messages = {
        ":mamba": "general.architecture: .*mamba",
        ":ints": "the kind I32 is not supported",
        ":text": "tokenizer.ggml.pre: .*'new'",
        ":Q4_0": "00002-of-00002.gguf",
        ":Q8_0": "matches no GGUF file. There are: big-BF16.gguf, ints.gguf",
        ":BF16": "matches several GGUF files.*big-BF16.gguf, tiny.BF16.gguf$",
        "": "has only GGUF files; name one by its ending",
    }
    for tag, message in messages.items():
        with refused(message):
            atb.LLM(f"me/tiny{tag}")
    assert not hub()
