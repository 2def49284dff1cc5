"""The peers that are loaded, and those that had to be left out."""

from collections.abc import Collection

from atb_py.bench.agreement import Judge
from atb_py.bench.engines import Worker
from atb_py.bench.peers.setting import Setting
from atb_py.errors import AtbError


class Lineup:
    def __init__(self, judge: Judge) -> None:
        self.left_out: dict[Setting, str] = {}  # with the reason
        self._judge, self._workers = judge, dict[Setting, Worker]()

    def only(self, settings: Collection[Setting]) -> dict[Setting, Worker]:
        """Those of these that load and pass the check. The others are closed first, for their memory."""
        for setting in self._workers.keys() - settings:
            self._workers.pop(setting).close()
        for setting in settings:
            if setting not in self._workers and setting not in self.left_out:
                self._load(setting)
        return dict(self._workers)

    def close(self) -> None:
        self.only(())

    def _load(self, setting: Setting) -> None:
        self._workers[setting] = worker = Worker(setting)
        try:
            self._judge.check(setting.name, worker)
        except AtbError as error:
            self.left_out[setting] = str(error)
            self._workers.pop(setting).close()
