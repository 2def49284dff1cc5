"""Which of the peers' settings a run tries."""

import re
from collections.abc import Callable
from pathlib import Path

from atb_py.errors import AtbError
from atb_py.models.checkpoints.files import read_json

# Takes the names of a row and of a setting.
Wanted = Callable[[str, str], bool]


def wanted_settings(pattern: str, earlier: Path | None) -> Wanted:
    """Those that the pattern finds. For a row that an earlier run's JSON has, only each engine's best there."""
    winners = _winners(earlier) if earlier else {}

    def wanted(row: str, setting: str) -> bool:
        return bool(re.search(pattern, setting, re.IGNORECASE)) and (not winners.get(row) or setting in winners[row])

    return wanted


def _winners(path: Path) -> dict[str, list[str]]:
    try:
        return {row["name"]: list(row["peers"]) for row in read_json(path)["rows"]}
    except (KeyError, TypeError):
        raise AtbError(f"{path}: expected the output of `atb bench` with --json") from None
