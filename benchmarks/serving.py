"""`atb serve` under vLLM's own serving benchmark, beside atb.LLM and llama.cpp on the same lengths.

`make bench-serve` runs it. Throughput is of output tokens, over a time that includes the prompts. The server's
figures also pay for HTTP, streaming and the benchmark's client, all on the same cores.
"""

import contextlib
import io
import socket
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

import openai
import torch
import typer
from vllm.benchmarks import serve as vllm_bench
from vllm.utils.argparse_utils import FlexibleArgumentParser

import atb_py as atb
from atb_py.bench.engines import Worker
from atb_py.bench.peers import llama_cpp
from atb_py.bench.report import machine
from atb_py.bench.timing import Figure, timed

PROMPT_TOKENS, NEW_TOKENS = 128, 64
WAVES = {1: 3, 16: 1}  # by the number of clients: the requests that each sends in a round


@contextlib.contextmanager
def server(model, *flags):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [Path(sys.executable).with_name("atb"), "serve", model, f"--port={port}", *flags]
    with Path("build/serving.log").open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
            while process.poll() is None:
                with contextlib.suppress(openai.APIConnectionError):
                    client.models.list()
                    break
                time.sleep(0.5)
            else:
                sys.exit(f"the server failed to start: see {log.name}")
            yield client
        finally:
            process.terminate()


def served(client, model, clients, seed):
    requests = clients * WAVES[clients]
    parser = FlexibleArgumentParser()
    vllm_bench.add_cli_args(parser)
    flags = f"""--host 127.0.0.1 --port {client.base_url.port} --dataset-name random --seed {seed} --disable-tqdm
        --random-input-len {PROMPT_TOKENS} --random-output-len {NEW_TOKENS} --ignore-eos --temperature 0
        --num-prompts {requests} --max-concurrency {clients}"""
    with contextlib.redirect_stdout(io.StringIO()):
        result = vllm_bench.main(parser.parse_args(["--model", model, *flags.split()]))
    assert result["total_output_tokens"] == requests * NEW_TOKENS, result
    return {
        "atb serve, tokens/s": result["output_throughput"],
        "atb serve, ms to the first token": result["median_ttft_ms"],
        "atb serve, ms for each token after": result["median_tpot_ms"],
    }


def direct(llm, clients):
    waves = torch.randint(1000, (WAVES[clients], clients, PROMPT_TOKENS)).tolist()
    seconds = timed(lambda: [llm.generate(prompts, max_new_tokens=NEW_TOKENS, ignore_eos=True) for prompts in waves])
    return {"atb.LLM, tokens/s": len(waves) * clients * NEW_TOKENS / seconds}


def peer(setting, clients):
    prompts = torch.randint(1000, (clients, PROMPT_TOKENS)).tolist()
    with contextlib.closing(Worker(setting)) as worker:
        worker.prefill([[0]], 1)  # reads the weights in
        seconds = worker.prefill(prompts, NEW_TOKENS).seconds + worker.decode(NEW_TOKENS - 1).seconds
    return {f"{setting.name}, tokens/s": clients * NEW_TOKENS / seconds}


def ratios(figures):
    """Within one round, as a machine's speed drifts between rounds."""
    ours = figures["atb serve, tokens/s"]
    others = {who: [x for name, x in figures.items() if name.startswith(who)] for who in ("atb.LLM", "llama.cpp")}
    return {f"atb serve over {who}": ours / max(rates) for who, rates in others.items() if rates}


def main(model: str, int8: bool = False, rounds: int = 5, peers: Path = Path(".peers")):
    settings, samples = list(llama_cpp.settings(peers, model, "int8" if int8 else "16-bit")), defaultdict(list)
    with server(model, "--no-enable-prefix-caching", *["--quantize=int8"] * int8) as client:
        llm, prompt = atb.LLM(model, quantize="int8" if int8 else None, enable_prefix_caching=False), "Once upon a time"
        answer = client.completions.create(model=model, prompt=prompt, max_tokens=16, temperature=0).choices[0].text
        assert answer == llm.generate(prompt, max_new_tokens=16)[0].text
        for clients in WAVES:  # plans each size, and touches the KV memory
            served(client, model, clients, seed=rounds)
            direct(llm, clients)
        for seed in range(rounds):
            for clients in WAVES:
                figures = served(client, model, clients, seed) | direct(llm, clients)
                for setting in settings if clients > 1 else ():
                    figures |= peer(setting, clients)
                for name, value in (figures | ratios(figures)).items():
                    samples[clients, name].append(value)
    print(machine(torch.device("cpu")))
    for (clients, name), values in samples.items():
        figure = Figure.of(values)
        print(f"{clients:2} at once  {name:40}{figure.median:8.2f} ±{figure.spread / 2:.0%}")


if __name__ == "__main__":
    typer.run(main)
