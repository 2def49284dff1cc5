import sys

import pytest

from atb_py.cli import main


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs `atb`. Gives the exit status or message, and what was printed."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["atb", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as caught:
            main()
        return caught.value.code, capsys.readouterr()

    return run
