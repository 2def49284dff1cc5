"""Finds where a sequence last ended as it does now."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

_CHARACTERS = 0x110000
_MATCHES = (12, 8, 5, 3)  # lengths of the ending that is looked up. Shorter ones are wrong too often to pay
_COPY = 6  # so many tokens in a row from one place count as copying it
_EDIT = 4  # a copy may be taken up again after so many tokens of something else
_NEAR = 8  # and that far ahead in its source


def spell(tokens: ArrayLike) -> str:
    """A character for each token, as strings are searched fast."""
    return str((np.asarray(tokens, "<u4") % _CHARACTERS).tobytes(), "utf-32-le", "surrogatepass")


def look_up(text: str, lengths: Sequence[int]) -> tuple[int, int]:
    """The first of the falling lengths at which the ending has come before, and where it was followed.

    If there is none, 0 and the text's end.
    """
    if text.rfind(text[-lengths[-1] :], 0, -1) >= 0:  # mostly it is not, and one search settles it
        for length in lengths:
            if (at := text.rfind(text[-length:], 0, -1)) >= 0:
                return length, at + length
    return 0, len(text)


class Trail:
    """One sequence's drafts. Where a copy was left for a small edit, a shorter match takes it up again."""

    def __init__(self) -> None:
        self._text = ""
        self._match = (0, 0)  # the last draft's, as `look_up` gives it
        self._left: tuple[int, int] | None = None  # where the last copy ended, in its source and in itself

    def draft(self, tokens: list[int], most: int) -> list[int]:
        self._text += spell(tokens[len(self._text) :])
        length, start = look_up(self._text, _MATCHES)
        if not length:
            (length, start), most = self._take_up(), min(most, _NEAR)
        elif length < _MATCHES[0]:
            most = min(most, length)  # a short match earns a short draft
        self._match = length, start
        return (tokens[start : start + most] * most)[:most]  # a match that runs into the end is a loop

    def note(self, accepted: int) -> None:
        length, start = self._match
        if length + accepted >= _COPY:
            self._left = start + accepted, len(self._text) + accepted

    def _take_up(self) -> tuple[int, int]:
        text = self._text
        if self._left and len(text) - self._left[1] <= _EDIT:
            source = self._left[0]
            for length in (2, 1):
                if (at := text.find(text[-length:], source - length + 1, min(source + _NEAR, len(text) - 1))) >= 0:
                    return length, at + length
        return 0, len(text)
