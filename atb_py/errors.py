"""The library's one error type."""

import re


class AtbError(RuntimeError):
    """A call that atb-py cannot carry out. The message names the cause.

    >>> atb.linear(ones(2, 8), ones(4, 7))
    Traceback (most recent call last):
    atb_py.AtbError: Linear (node 'Linear_0'): weight: expected shape [outputs, 8], got float32[4, 7]
    """

    __module__ = "atb_py"


def expect(holds: object, argument: str, expected: object, got: object) -> None:
    """Refuse `argument` unless `holds`. Callers further up add the op's and the node's names.

    >>> expect(7 % 2 == 0, "x", "an even width", 7)
    Traceback (most recent call last):
    atb_py.AtbError: x: expected an even width, got 7
    """
    if not holds:
        raise AtbError(f"{argument}: expected {expected}, got {got}")


class naming:
    """Prefixes an AtbError raised within with where it happened. A class, as contextlib costs a microsecond."""

    def __init__(self, place: str) -> None:
        self._place = place

    def __enter__(self) -> None:
        pass

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, AtbError):
            error.args = (f"{self._place}: {error}",)


def printable(text: str) -> str:
    """Users' text, with the characters that would steer a terminal spelled out."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: ascii(match[0])[1:-1], text)


def one_line(said: object, most: int = 400) -> str:
    """What another library or a file says, fit to stand in a message."""
    text = " ".join(str(said).split()) or type(said).__name__
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[:most]) + "..." * (len(text) > most)
