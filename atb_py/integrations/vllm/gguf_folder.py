"""vLLM reads no GGUF. It is shown a folder with the file's config and tokenizer, and the decoder reads the weights."""

import hashlib
import json
from pathlib import Path

from atb_py.errors import AtbError
from atb_py.models.checkpoints.constants import default_dtype
from atb_py.models.checkpoints.files import WEIGHTS
from atb_py.models.checkpoints.gguf.model import GgufModel
from atb_py.models.text.tokenizer import text_of


def folder_for(model: GgufModel) -> Path:
    """Among the assets of huggingface_hub's cache, as it must outlast this process."""
    from huggingface_hub import cached_assets_path
    from safetensors.torch import save_file
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    status = model.path.stat()
    identity = hashlib.sha256(repr((model.path, status.st_size, status.st_mtime_ns)).encode()).hexdigest()[:16]
    config = model.config()
    config["rope_parameters"].pop("divisors", None)  # transformers has no such key
    config["architectures"] = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config["model_type"]]]
    config["dtype"] = str(default_dtype(model.tensors())).removeprefix("torch.")
    config |= {"bos_token_id": model.vocabulary.bos_token_id, "eos_token_id": sorted(model.end_tokens()) or None}
    try:
        folder = cached_assets_path("atb-py", "gguf", identity)
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": config["eos_token_id"]}))
        save_file({}, folder / WEIGHTS)
        if model.vocabulary.exists:
            text_of(model.path, model, config["max_position_embeddings"]).tokenizer.save_pretrained(folder)
    except OSError as error:
        raise AtbError(f"cannot write the tokenizer of {model.path} for vLLM; set HF_ASSETS_CACHE: {error}") from None
    return folder
