"""transformers' tokenizer for a GGUF file's vocabulary.

transformers can read such a file itself, but splits text as GPT-2 does wherever it does not know the pre-tokenizer,
SmolLM's for one, and leaves out Qwen's normalizer. Both change the token ids.
"""

from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from atb_py.models.checkpoints.gguf.splittings import SPLITTINGS
from atb_py.models.checkpoints.gguf.vocabulary import TokenType, Vocabulary

_SPACE = "\u2581"  # as sentencepiece writes it
_ADDED = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
_KEEP = ("<unk>", "<s>", "<|endoftext|>")  # the spaces after them, in Phi-3


def build_tokenizer(vocabulary: Vocabulary) -> Any:
    from transformers import PreTrainedTokenizerFast

    tokens, pieces = vocabulary.tokens, vocabulary.model != "gpt2"
    ids = {token: i for i, token in reversed(list(enumerate(tokens)))}
    # transformers copies what it is given, by way of JSON, so the vocabulary goes in afterwards.
    empty = Tokenizer(models.BPE())
    template = templates if (templates := vocabulary.templates).keys() - {"default"} else templates.get("default")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=empty, chat_template=template)
    backend = tokenizer.backend_tokenizer
    (_as_sentencepiece if pieces else _as_byte_pairs)(backend, vocabulary, ids)
    backend.add_tokens(_added_tokens(vocabulary))
    begins = pieces or SPLITTINGS[vocabulary.pre].begins
    begins = begins if vocabulary.add_bos_token is None else vocabulary.add_bos_token
    backend.post_processor = _framing(vocabulary, begins)
    named = {
        "bos_token": vocabulary.bos_token_id,
        "eos_token": vocabulary.eos_token_id,
        "unk_token": vocabulary.unknown_token_id,
        "pad_token": vocabulary.padding_token_id,
    }
    tokenizer.add_special_tokens({name: tokens[i] for name, i in named.items() if i is not None})
    return tokenizer


def _is_phi3(vocabulary: Vocabulary) -> bool:
    """No key tells of its two habits: most added tokens swallow the spaces after them, and a space follows each."""
    return (vocabulary.architecture, vocabulary.model) == ("phi3", "llama")


def _added_tokens(vocabulary: Vocabulary) -> list[AddedToken]:
    strips = _is_phi3(vocabulary)
    return [
        AddedToken(
            token, normalized=False, special=kind != TokenType.USER_DEFINED, rstrip=strips and token not in _KEEP
        )
        for token, kind in zip(vocabulary.tokens, vocabulary.token_type, strict=False)
        if kind in _ADDED
    ]


def _stated_merges(vocabulary: Vocabulary) -> list[tuple[str, str]]:
    return [merge.partition(" ")[::2] for merge in vocabulary.merges]


def _scored_merges(vocabulary: Vocabulary, ids: dict[str, int]) -> Any:
    """A token's score tells when it is made."""
    from transformers.tokenization_utils_base import generate_merges

    # A file that was converted from tokenizer.json has one score throughout, and its tokens in the order of merging.
    scores = dict(zip(vocabulary.tokens, vocabulary.scores, strict=True)) if len(set(vocabulary.scores)) > 1 else None
    return generate_merges(ids, scores)


def _as_byte_pairs(backend: Any, vocabulary: Vocabulary, ids: dict[str, int]) -> None:
    splitting = SPLITTINGS[vocabulary.pre]
    backend.model = models.BPE(ids, _stated_merges(vocabulary), ignore_merges=splitting.whole_words)
    if splitting.composes:
        backend.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=bool(vocabulary.add_space_prefix), use_regex=False)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence([*splits, to_bytes]), decoders.ByteLevel()


def _as_sentencepiece(backend: Any, vocabulary: Vocabulary, ids: dict[str, int]) -> None:
    """As transformers' LlamaTokenizer."""
    tokens, unknown = vocabulary.tokens, vocabulary.unknown_token_id or 0
    merges = _stated_merges(vocabulary) if vocabulary.model == "gemma4" else _scored_merges(vocabulary, ids)
    backend.model = models.BPE(ids, merges, unk_token=tokens[unknown], fuse_unk=True, byte_fallback=True)
    prefixed = vocabulary.add_space_prefix is not False
    if prefixed and _is_phi3(vocabulary):
        backend.normalizer = normalizers.Prepend(_SPACE)
    backend.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, "first" if prefixed else "never", split=False)
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=int(prefixed))])


def _framing(vocabulary: Vocabulary, begins: bool) -> Any:
    wanted = {"bos": (begins, vocabulary.bos_token_id), "eos": (vocabulary.add_eos_token, vocabulary.eos_token_id)}
    ends = {name: i for name, (added, i) in wanted.items() if added and i is not None}
    special = [{"id": name, "ids": [i], "tokens": [vocabulary.tokens[i]]} for name, i in ends.items()]
    single = [piece for piece in ("bos", "$A", "eos") if piece in ends or piece == "$A"]
    return processors.TemplateProcessing(single=single, special_tokens=special)
