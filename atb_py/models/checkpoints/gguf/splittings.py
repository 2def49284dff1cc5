"""How text is cut into the words that byte pairs are merged within. A GGUF file gives only the name of this."""

from typing import NamedTuple


class Splitting(NamedTuple):
    patterns: tuple[str, ...]  # each cuts up the pieces that the one before has left
    composes: bool = False  # the text is put in Unicode's NFC first
    whole_words: bool = False  # a word that is a token is taken without merging
    begins: bool = False  # with its first token, where the file does not say


_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _words(digits: str, letters: str = r"\p{L}") -> str:
    return rf"{_SUFFIX}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(digits: str, suffix: str = "") -> str:
    """A capital after a small letter begins a word."""
    upper, lower = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    words = f"{_LEAD}{upper}*{lower}+{suffix}|{_LEAD}{upper}+{lower}*{suffix}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = Splitting((_words(_THREE_DIGITS),), whole_words=True)

# DeepSeek's first tokenizer lists the letters that have a case, but for these.
_UNLISTED = (
    "\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d\ua790-\ua7ff\uab30-\uab68"
    "\U00010570-\U000105bc\U00010d50-\U00010d85\U00016e40-\U0001df2a"
)
_DEEPSEEK = (
    r"[\r\n]",
    rf"\s?[\p{{Lu}}\p{{Ll}}\p{{Lt}}&&[^{_UNLISTED}]]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    "[\u0800-\u9fa5\uac00-\ud7ff]+",
    _DIGIT,
)
_DEEPSEEK3 = (
    _THREE_DIGITS,
    "[\u3040-\u30ff\u4e00-\u9fa5]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)

SPLITTINGS = {
    "gpt-2": Splitting((_GPT2,)),
    **dict.fromkeys(("smollm", "starcoder", "refact"), Splitting((_DIGIT, _GPT2))),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), _LLAMA3._replace(begins=True)),
    **dict.fromkeys(("smaug-bpe", "glm4"), _LLAMA3),
    "dbrx": Splitting(_LLAMA3.patterns),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), Splitting((_words(_DIGIT),), composes=True)),
    "qwen35": Splitting((_words(_DIGIT, r"\p{L}\p{M}"),), composes=True),
    "tekken": Splitting((_cased_words(_DIGIT),), whole_words=True, begins=True),
    "gpt-4o": Splitting((_cased_words(_THREE_DIGITS, f"{_SUFFIX}?"),), whole_words=True),
    "deepseek-llm": Splitting(_DEEPSEEK),
    "deepseek-v3": Splitting(_DEEPSEEK3),
}
