"""GGUF files on the hub, named as llama.cpp names them: owner/repo:Q4_K_M."""

import io
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from atb_py.errors import AtbError, naming
from atb_py.models.checkpoints.gguf.header import Header, read_header
from atb_py.models.checkpoints.gguf.model import GgufModel, part_names

_ENDING = r"(-[0-9]{5}-of-[0-9]{5})?\.gguf"


def download_gguf(name: str, revision: str | None) -> Path:
    """Gives the first part. What we cannot run is refused by its headers, before gigabytes arrive."""
    from huggingface_hub import constants, hf_hub_download, model_info, try_to_load_from_cache

    repo, _, tag = name.partition(":")
    try:
        info = model_info(repo, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except Exception:
        if cached := _cached(repo, tag, revision):
            return cached
        raise
    parts = part_names(_choose(name, tag, [file.rfilename for file in info.siblings or ()]))
    if not all(isinstance(try_to_load_from_cache(repo, part, revision=info.sha), str) for part in parts):
        with naming(name):
            GgufModel(Path(parts[0]), partial(_remote_header, repo, info.sha))
    # By the revision's own name, which the cache thus learns. All else comes from that commit.
    first = Path(hf_hub_download(repo, parts[0], revision=revision))
    for part in parts[1:]:
        hf_hub_download(repo, part, revision=first.parents[parts[0].count("/")].name)
    return first


def models_among(files: Iterable[str]) -> list[str]:
    """Each one's first part. An image encoder has the same tags as its model."""
    found = {part_names(file)[0] for file in files if file.lower().endswith(".gguf")}
    return sorted(file for file in found if not Path(file).name.lower().startswith("mmproj"))


def _matching(tag: str, files: Iterable[str]) -> list[str]:
    """A tag is a file's whole name, or the end of it. Q4_0 is not the end of IQ4_0, nor F16 of BF16."""
    pattern = re.compile(rf"(^|[-._/]){re.escape(tag)}({_ENDING})?$", re.IGNORECASE)
    return [file for file in models_among(files) if pattern.search(file)]


def _choose(name: str, tag: str, files: list[str]) -> str:
    found = _matching(tag, files)
    if len(found) != 1:
        problem = "matches several GGUF files; give one's name after the colon" if found else "matches no GGUF file"
        raise AtbError(f"{name}: {problem}. There are: {', '.join(found or models_among(files)) or 'none'}")
    return found[0]


def _cached(repo: str, tag: str, revision: str | None) -> Path | None:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    with suppress(LocalEntryNotFoundError):
        folder = Path(snapshot_download(repo, revision=revision, allow_patterns=[], local_files_only=True))
        found = _matching(tag, (path.relative_to(folder).as_posix() for path in folder.rglob("*")))
        return folder / found[0] if len(found) == 1 else None
    return None


def _remote_header(repo: str, commit: str | None, file: Path) -> Header:
    """Hangs up once the header has come."""
    from huggingface_hub import constants, get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

    url, headers = hf_hub_url(repo, file.as_posix(), revision=commit), build_hf_headers()
    options: dict[str, Any] = {"follow_redirects": True, "timeout": constants.HF_HUB_DOWNLOAD_TIMEOUT}
    with get_session().stream("GET", url, headers=headers | {"Accept-Encoding": "identity"}, **options) as response:
        hf_raise_for_status(response)
        size = int(response.headers.get("Content-Length", 1 << 62))
        with naming(file.name):
            return read_header(io.BufferedReader(_Body(response.iter_bytes())), size)


class _Body(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._chunk = chunks, io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if count := self._chunk.readinto(buffer):
            return count
        self._chunk = io.BytesIO(next(self._chunks, b""))
        return self._chunk.readinto(buffer)
