"""The regular expressions by which a config picks modules. `re` could not stop one that backtracks without end."""

import math
import re
import reprlib
from functools import lru_cache
from typing import Annotated, Any

from pydantic import AfterValidator

from atb_py.errors import AtbError

_SECONDS = 2.0
_MAX_REPEATS = 1 << 16  # compiling writes each one out


@lru_cache(1024)
def _compiled(pattern: str) -> Any:
    import regex

    counts = re.findall(r"\{0*([1-9][0-9]{0,9})", pattern)
    if math.prod(map(int, counts)) > _MAX_REPEATS:
        raise ValueError(f"a regular expression may have at most {_MAX_REPEATS} counted repeats")
    try:
        return regex.compile(pattern)
    except (regex.error, RecursionError) as error:
        raise ValueError(f"not a regular expression: {error}") from None


def checked(pattern: str) -> str:
    _compiled(pattern)
    return pattern


Pattern = Annotated[str, AfterValidator(checked)]


def matches(pattern: str, name: str, *, whole: bool = False, start: int = 0) -> bool:
    """As `re.match`, or with `whole` as `re.fullmatch`."""
    compiled = _compiled(pattern)
    match = compiled.fullmatch if whole else compiled.match
    try:
        return bool(match(name, pos=start, concurrent=False, timeout=_SECONDS))
    except TimeoutError:
        raise AtbError(f"the config's pattern {reprlib.repr(pattern)} takes over {_SECONDS} s on {name}") from None
