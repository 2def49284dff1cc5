"""llama.cpp as a peer, through its own benchmark programs. `make bench` builds them."""

import json
import subprocess
from functools import partial
from pathlib import Path

import torch

from atb_py.bench.timing import Trial
from atb_py.errors import AtbError


class LlamaCpp:
    def __init__(self, peers: Path, model: str) -> None:
        self._programs, self._stem = peers / "llama.cpp/build/bin", peers / Path(model).name

    def _file(self, weights: str) -> Path:
        return Path(f"{self._stem}-{weights}.gguf")

    @property
    def available(self) -> bool:
        return self._programs.is_dir() and self._file("f16").exists()

    def _run(self, program: str, weights: str, *arguments: object) -> str:
        command = [self._programs / program, "-m", self._file(weights), "-t", torch.get_num_threads(), *arguments]
        run = subprocess.run(list(map(str, command)), capture_output=True, text=True, stdin=subprocess.DEVNULL)
        if run.returncode:
            raise AtbError(f"{program} failed: {run.stderr[-500:]}")
        return run.stdout

    def complete(self, weights: str, prompt: str, tokens: int) -> str:
        return self._run("llama-completion", weights, "-p", prompt, "-n", tokens, "-c", 256, "--temp", 0, "-no-cnv")

    def batched(self, weights: str, flash: str, sequences: int, context: int, tokens: int) -> dict[str, float]:
        """The record of llama-batched-bench: `t` is the seconds in all, and `speed_tg` the tokens/s of decode."""
        sizes = ("-npp", context, "-ntg", tokens, "-npl", sequences, "-c", 256 * sequences)
        text = self._run("llama-batched-bench", weights, "-fa", flash, *sizes, "--output-format", "jsonl")
        return dict(json.loads(text[text.index("{") : text.rindex("}") + 1]))

    def trials(self, *, int8: bool, sequences: int, context: int, tokens: int) -> dict[str, Trial]:
        """One for each setting that could be its best. With no tokens to decode, the prefill is timed."""
        return {
            f"llama.cpp {weights}, flash {flash}": partial(self._time, weights, flash, sequences, context, tokens)
            for weights in (["q8_0"] if int8 else ["f16", "bf16"])
            for flash in ("on", "off")
        }

    def _time(self, weights: str, flash: str, sequences: int, context: int, tokens: int) -> float:
        if sequences > 1:
            return 1 / self.batched(weights, flash, sequences, context, tokens)["speed_tg"]
        lengths = ("-p", 0, "-n", tokens, "-d", context) if tokens else ("-p", context, "-n", 0)
        [result] = json.loads(self._run("llama-bench", weights, "-fa", flash, *lengths, "-r", 1, "-o", "json"))
        return 1 / float(result["avg_ts"])
