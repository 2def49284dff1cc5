"""The model benchmark, against a stand-in for the peers."""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import closing
from itertools import product
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import atb_py as atb
from atb_py.bench import agreement, arithmetic, bandwidth, model, qualifying
from atb_py.bench.engines import Worker, our_engine
from atb_py.bench.model_floor import weight_bytes
from atb_py.bench.peers import ENGINES, transformers
from atb_py.bench.peers.setting import Setting
from atb_py.bench.selection import wanted_settings
from atb_py.bench.turns import OURS, Player, Work, equal_turns
from atb_py.bench.workers.protocol import Answer
from atb_py.cli import app


def stand_in(behaviour, *tokens, engine="A"):
    program = (sys.executable, Path(__file__).with_name("stand_in.py"))
    return Setting(engine, behaviour, program, (behaviour, *map(str, tokens)))


class Clockwork:
    """An engine whose every step takes so long, and which notes what it is asked."""

    def __init__(self, seconds):
        self.seconds, self.prompts, self.steps = seconds, [], []

    def prefill(self, prompts, room):
        self.prompts += prompts
        return Answer(10 * self.seconds, [])

    def decode(self, steps):
        self.steps.append(steps)
        return Answer(steps * self.seconds, [])


@pytest.fixture(scope="module")
def llm(tiny):
    return atb.LLM(tiny[0])


def test_a_worker_continues_its_sequences_until_the_next_prefill():
    with closing(Worker(stand_in("slow"))) as worker:
        assert worker.prefill([[1, 10], [2, 20]], 8).tokens == [11, 21]
        seconds, tokens = worker.decode(2)
        assert tokens == [12, 22, 13, 23]
        assert seconds == 2000
        assert worker.prefill([[5]], 8).tokens + worker.decode(1).tokens == [6, 7]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_waiting_worker_uses_no_processor():
    with closing(Worker(stand_in("spin"))) as worker:
        worker.prefill([[1]], 1)
        stat, deadline = Path(f"/proc/{worker._process.pid}/stat"), time.monotonic() + 10
        while stat.read_text().rpartition(")")[2].split()[0] != "T":
            assert time.monotonic() < deadline
        assert worker.decode(1).tokens == [3]


def test_a_dead_worker_is_named_with_its_last_words():
    with closing(Worker(stand_in("crash"))) as worker:
        for _ in range(2):
            with pytest.raises(atb.AtbError, match=r"(?s)A crash ended with status 1.*no such model"):
                worker.prefill([[1]], 1)


def test_one_prefill_serves_turns_until_the_room_is_used():
    player = Player(engine := Clockwork(0.5), Work(100, room=8, sequences=2), 1000)
    turns = [(player.turn(4), player.mean_context) for _ in range(3)]
    assert turns == [(0.25, 102.5), (0.25, 106.5), (0.25, 102.5)]
    assert len(engine.prompts) == len(set(map(tuple, engine.prompts))) == 4


def test_everyone_gets_the_steps_that_take_the_time_on_average():
    engines = {OURS: Clockwork(0.1), "peer": Clockwork(0.4)}
    trials, _ = equal_turns({name: Player(engine, Work(4, room=64), 1000) for name, engine in engines.items()}, 1.0)
    assert [trial() for trial in trials.values()] == pytest.approx([0.1, 0.4])
    assert [engine.steps[-1] for engine in engines.values()] == [4, 4]


def test_a_long_prefill_is_not_spent_on_warming_up():
    engines = {OURS: Clockwork(1), "peer": Clockwork(2)}
    trials, _ = equal_turns({name: Player(engine, Work(5, room=0), 1000) for name, engine in engines.items()}, 1.0)
    assert trials["peer"]() == 4
    assert len(engines["peer"].prompts) == 1


@pytest.mark.parametrize(("rate", "contexts"), [(1000, [512, 2048]), (100, [32, 256])])
def test_a_heat_shortens_what_it_cannot_afford(rate, contexts):
    assert [qualifying.shortened(work, rate).context for work in (Work(512, 0), Work(2048, 192))] == contexts


def test_a_near_tie_passes_the_check_and_a_poor_token_does_not():
    logits = torch.tensor([[*[-1.0, 1.0] * 500, 4.95, 5.0]] * 2)
    assert agreement.shortfall(logits, [1001, 1000]) < min(agreement._TOLERANCES.values())
    assert agreement.shortfall(logits, [1001, 1]) > max(*agreement._TOLERANCES.values(), agreement._TOLERANCE_AT_4_BITS)


def test_transformers_takes_its_steps_on_request(tiny, llm):
    setting, prompts = next(transformers.settings(Path(), str(tiny[0]), "16-bit")), [[5, 6, 7], [8, 9, 10]]
    with closing(Worker(setting)) as worker:
        for steps in (2, 4):  # ends early, and then uses all the room
            ours, theirs = (e.prefill(prompts, 4).tokens + e.decode(steps).tokens for e in (our_engine(llm), worker))
            assert ours == theirs


def test_a_step_reads_the_weights_as_they_are_held(save_model):
    folder, stock = save_model("llama", vocab_size=256, hidden_size=192, intermediate_size=128)  # so, no padding
    projections = sum(w.nbytes for name, w in stock.named_parameters() if "embed" not in name)
    assert weight_bytes(atb.LLM(folder)) == pytest.approx(projections, rel=0.01)
    assert projections / 4 < weight_bytes(atb.LLM(folder, quantize="int8")) < projections / 3


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("c++"), reason="builds the loop")
def test_the_read_loop_reads_every_word_once(tmp_path):
    script = Path(__file__).parents[3] / "benchmarks/peers/read_loop.sh"
    subprocess.run([script], env=os.environ | {"PEERS_DIR": str(tmp_path)}, check=True)
    for count, streams in product((3, 130, 10_007), (1, 2, 8)):
        words = torch.randint(1 << 40, (count,))
        assert bandwidth.own_loop(tmp_path / "read_loop.so", words, streams)() == words.sum()


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("c++"), reason="builds the loop")
def test_the_floor_of_arithmetic_is_a_loop_once_that_is_built(tmp_path, monkeypatch):
    monkeypatch.setattr(arithmetic, "_product", lambda *_: lambda: 1.0)  # a second for each of torch's operations
    assert arithmetic.multiplying(tmp_path, ["fp32"])[0] == "fp32 matrix rate"
    script = Path(__file__).parents[3] / "benchmarks/peers/multiply_loop.sh"
    subprocess.run([script], env=os.environ | {"PEERS_DIR": str(tmp_path)}, check=True)
    assert arithmetic.multiplying(tmp_path, ["fp32", "bf16"])[0] == "fp32 peak"


def test_a_peer_that_is_not_installed_has_no_settings(tmp_path):
    assert not [
        setting for peer in ENGINES for kind in ("16-bit", "int8", "Q4_0") for setting in peer(tmp_path, "a/b", kind)
    ]


def test_a_row_names_the_fastest_peer_that_writes_our_text(tiny, llm, monkeypatch, tmp_path):
    texts = llm.generate(agreement.Judge(llm, "16-bit").prompts, max_new_tokens=1 + agreement._STEPS)
    text = [token for step in zip(*(result.token_ids for result in texts), strict=True) for token in step]
    settings = [stand_in("slow", *text), stand_in("quick", *text), stand_in("slow", *text, engine="B")]
    settings.append(stand_in("swapped", *text[1:], text[0], engine="C"))
    monkeypatch.setattr(model, "_RUNS", [model._Run("decode", Work(4, room=2), against=(lambda *_: settings,))])
    monkeypatch.setattr(model, "_TURN_SECONDS", 0.01)
    monkeypatch.setattr(qualifying, "_TURN_SECONDS", 0.01)
    monkeypatch.setattr(bandwidth, "_BEYOND_CACHES", 1 << 20)
    monkeypatch.setattr(arithmetic, "_MATRIX", 64)
    monkeypatch.setattr(arithmetic, "_SMALL_MATRIX", 64)
    run = CliRunner().invoke(app, ["bench", "model", str(tiny[0]), "--rounds", "3", "--json"])
    [row] = json.loads(run.stdout)["rows"]
    assert (row["peer"], list(row["peers"])) == ("A quick", ["A quick", "B slow"])
    assert row["ratio"] == row["peers"]["A quick"]["ratio"] < row["peers"]["B slow"]["ratio"]
    assert [reason[:15] for reason in row["left_out"]] == ["C swapped wrote"]

    (earlier := tmp_path / "run.json").write_text(run.stdout)
    wanted = wanted_settings("^a", earlier)
    assert [setting.name for setting in settings if wanted("decode", setting.name)] == ["A quick"]
    assert [setting.name for setting in settings if wanted("prefill", setting.name)] == ["A slow", "A quick"]


@pytest.mark.parametrize(
    ("only", "installed", "count"), [("", True, 7), ("^decode", True, 4), ("^decode", False, 3), ("int8.*16", True, 1)]
)
def test_the_row_against_transformers_runs_only_on_request(only, installed, count):
    entrants = {run.name: [stand_in("quick")] * installed for run in model._RUNS}
    assert sum(model._is_chosen(run, only, entrants) for run in model._RUNS) == count


@pytest.mark.parametrize(("flags", "precision"), [([], "fast"), (["--precision", "exact"], "exact")])
def test_each_model_is_loaded_at_the_precision(monkeypatch, tmp_path, flags, precision):
    loaded = []
    monkeypatch.setattr(model, "LLM", lambda _, **options: loaded.append(options))
    monkeypatch.setattr(model, "_rows", lambda *_: ())
    CliRunner().invoke(app, ["bench", "model", str(tmp_path), *flags])
    common = {"precision": precision, "enable_prefix_caching": False}  # or a repeated prompt would not be read again
    assert loaded == [{"quantize": quantize, **common} for quantize in (None, "int8")]


def test_settings_come_only_from_a_model_run(tmp_path):
    (path := tmp_path / "other.json").write_text('{"rows": [{"name": "Pad"}]}')
    with pytest.raises(atb.AtbError, match="expected the output of `atb bench` with --json"):
        wanted_settings("", path)
