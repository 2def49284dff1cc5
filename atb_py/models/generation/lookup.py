"""Finds where a sequence last ended as it does now."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

_CHARACTERS = 0x110000


def spell(tokens: ArrayLike) -> str:
    """A character for each token, as strings are searched fast."""
    return (np.asarray(tokens, "<u4") % _CHARACTERS).tobytes().decode("utf-32-le", "surrogatepass")


def look_up(text: str, lengths: Sequence[int]) -> tuple[int, int]:
    """The first of the falling lengths at which the ending has come before, and where it was followed.

    If there is none, 0 and the text's end.
    """
    if text.rfind(text[-lengths[-1] :], 0, -1) >= 0:  # mostly it is not, and one search settles it
        for length in lengths:
            if (at := text.rfind(text[-length:], 0, -1)) >= 0:
                return length, at + length
    return 0, len(text)
