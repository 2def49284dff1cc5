"""Decode of a random qwen3_moe model with 32 experts, against transformers at its best setting.

python benchmarks/experts.py [FOLDER]    the model is made in FOLDER, unless it is there already
"""

import sys
import tempfile
import time
from functools import partial
from itertools import product
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

import atb_py as atb
from atb_py.bench.timing import best, interleave

# Qwen3-30B-A3B at half its width, with fewer layers, experts and tokens.
CONFIG = Qwen3MoeConfig(
    vocab_size=16384,
    hidden_size=1024,
    head_dim=128,
    num_attention_heads=16,
    num_key_value_heads=2,
    num_hidden_layers=8,
    num_experts=32,
    num_experts_per_tok=4,
    moe_intermediate_size=384,
    norm_topk_prob=True,
)
PROMPT, TOKENS, ROUNDS = list(range(100, 116)), 24, 7


def per_token(times: list[float]) -> float:
    """From the moments at which the tokens came, so that the prefill does not count."""
    return (times[-1] - times[0]) / (len(times) - 1)


def time_ours(llm: atb.LLM) -> float:
    tokens = llm._steps([PROMPT], TOKENS)
    return per_token([time.perf_counter() for _ in tokens])


def time_theirs(model, implementation: str) -> float:
    times = []

    def note_time(_ids, scores):
        times.append(time.perf_counter())
        return scores

    model.set_experts_implementation(implementation)
    model.generate(torch.tensor([PROMPT]), max_new_tokens=TOKENS, do_sample=False, logits_processor=[note_time])
    return per_token(times)


@torch.inference_mode()
def main(folder: Path) -> None:
    if not (folder / "config.json").exists():
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(CONFIG, dtype="bfloat16").save_pretrained(folder)
    llm = atb.LLM(folder, enable_prefix_caching=False)
    models = {dtype: AutoModelForCausalLM.from_pretrained(folder, dtype=dtype) for dtype in ("float32", "bfloat16")}

    # A median over the positions, as the bf16 cache may tip a close choice of experts.
    truth = models["float32"](torch.tensor([PROMPT])).logits[0]
    error = float(((llm.logits(PROMPT) - truth).norm(dim=1) / truth.norm(dim=1)).median())
    if not error < 0.01:
        sys.exit(f"the logits are {error:.1%} from transformers', so the times do not compare")

    settings = {
        f"transformers {dtype} {implementation}": partial(time_theirs, models[dtype], implementation)
        for dtype, implementation in product(models, ("eager", "grouped_mm"))
    }
    tried = interleave(settings, 2)
    peer = best(tried)
    time_ours(llm)
    figures = interleave({"atb-py": partial(time_ours, llm), peer: settings[peer]}, ROUNDS)
    for name, figure in (tried | figures).items():
        print(f"{name:34} {1 / figure.median:6.1f} tokens/s, spread {figure.spread:.0%}")
    print(f"{figures[peer].median / figures['atb-py'].median:.2f}x {peer}; logits within {error:.2%}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1] if len(sys.argv) > 1 else scratch))
