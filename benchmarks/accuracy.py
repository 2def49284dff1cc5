"""What options of LLM cost in accuracy, against transformers in fp32, on 2,000 tokens of Python's language reference.

python benchmarks/accuracy.py MODEL [OPTION=VALUE,...]...     such as: quantize=int4 kv_cache_dtype=int8,precision=exact
"""

import sys
from pydoc_data.topics import topics

import torch
from torch.nn.functional import cross_entropy, kl_div
from transformers import AutoModelForCausalLM, AutoTokenizer

import atb_py as atb

TOKENS = 2000


def perplexity(logits, ids):
    return cross_entropy(logits[:-1], ids[1:]).exp().item()


def divergence(logits, truth):
    """The mean KL divergence. In float64, all rows at once would take gigabytes."""
    pairs = (
        [x.double().log_softmax(1) for x in pair] for pair in zip(logits.split(100), truth.split(100), strict=True)
    )
    return sum(kl_div(*pair, reduction="sum", log_target=True).item() for pair in pairs) / len(truth)


def main(model, *settings):
    prose = " ".join((topics["objects"] + topics["execmodel"]).split())
    ids = torch.tensor(AutoTokenizer.from_pretrained(model).encode(prose)[:TOKENS])
    with torch.inference_mode():
        truth = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)(ids[None]).logits[0]
    print(f"transformers in fp32: perplexity {perplexity(truth, ids):.3f}")
    for setting in settings or ["precision=fast"]:
        logits = atb.LLM(model, **dict(option.split("=") for option in setting.split(","))).logits(ids)
        print(f"{setting}: perplexity {perplexity(logits, ids):.3f}, KL divergence {divergence(logits, truth):.2e}")


if __name__ == "__main__":
    main(*sys.argv[1:])
