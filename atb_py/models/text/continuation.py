"""The text that new tokens add to a prompt, worked out as they come, and ended by stop strings."""

import os
import re
from collections.abc import Sequence

from atb_py.models.text.tokenizer import Text

_BROKEN = "\ufffd"
_BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")
_CONTEXT = 4  # characters, and at first as many tokens
_UNTIDY = re.compile(r"[ '][nrv]?\Z")  # may become " ." or " n't", whose space transformers takes out


class Continuation:
    """A token's text depends on its neighbours, so new tokens are decoded behind some whose text is known."""

    def __init__(self, text: Text, prompt: Sequence[int], stops: Sequence[str]) -> None:
        self._text, self._stops = text, stops
        self._window, self._known = self._context(prompt)
        self._settled = self._unsettled = ""
        self.stopped = False

    @property
    def whole(self) -> str:
        """The text, if no more tokens come."""
        return self._settled + self._unsettled

    @property
    def certain(self) -> str:
        """As much of it as no further token can change, or take back as the beginning of a stop string."""
        text = self._settled
        longest = max(map(len, self._stops), default=0)
        places = range(max(len(text) - longest + 1, 0), len(text))
        return text[: next((at for at in places if any(stop.startswith(text[at:]) for stop in self._stops)), None)]

    def add(self, tokens: Sequence[int]) -> None:
        self._window += tokens
        decoded = self._text.decode(self._window)
        # The known text changes only if the prompt ended within a character.
        self._unsettled = decoded[len(os.path.commonprefix([self._known, decoded])) :]  # noqa: RUF071 (no paths)
        if (at := self._first_stop()) is not None:
            self._settled, self._unsettled, self.stopped = self.whole[:at], "", True
        elif self._unsettled and self._is_settled(decoded):
            self._settled, self._unsettled = self.whole, ""
            self._window, self._known = self._context(self._window)

    def _context(self, tokens: Sequence[int]) -> tuple[list[int], str]:
        """Enough of the last tokens that what follows is not taken for the start of a text, or of a character."""
        count = _CONTEXT
        while True:
            tail = list(tokens[-count:])
            known = self._text.decode(tail)
            if count >= len(tokens) or (len(known.strip(" " + _BROKEN)) >= _CONTEXT and not self._is_byte(tail[0])):
                return tail, known
            count *= 2

    def _first_stop(self) -> int | None:
        whole, seen = self.whole, len(self._settled)
        found = (whole.find(stop, max(seen - len(stop) + 1, 0)) for stop in self._stops)
        return min((at for at in found if at >= 0), default=None)

    def _is_settled(self, decoded: str) -> bool:
        """One stray byte spoils a whole run of byte tokens, so such a run is certain only once it has ended."""
        untidy = self._text.tokenizer.clean_up_tokenization_spaces and _UNTIDY.search(decoded)
        return not (untidy or decoded.endswith(_BROKEN) or self._is_byte(self._window[-1]))

    def _is_byte(self, token: int) -> bool:
        """Or one that is skipped, and so does not end a run."""
        piece = self._text.tokenizer.convert_ids_to_tokens(token)
        return piece is None or token in self._text.skipped or bool(_BYTE_TOKEN.fullmatch(piece))
