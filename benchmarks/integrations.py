"""Times the integrations against stock transformers, stock diffusers and Inductor.

python benchmarks/integrations.py generate | diffusers | compile
"""

import copy
import sys
from functools import partial

import torch
import transformers
from diffusers.models.embeddings import apply_rotary_emb
from diffusers.models.transformers.transformer_flux import FluxAttention
from torch._inductor.utils import fresh_cache
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

import atb_py as atb
from atb_py.bench.timing import interleave, repeating, timed
from atb_py.integrations.diffusers.prologue import prepare

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
IMAGE, TEXT, HEADS, HEAD = 1024, 512, 24, 128  # Flux.1 at 512 x 512


def race(title, functions, rounds, *, warm=False):
    """The ratios are to the fastest contender that is not ours."""
    trials = {name: partial(timed, f) if warm else repeating(f) for name, f in functions.items()}
    figures = interleave(trials, rounds)
    peer = min(figure.median for name, figure in figures.items() if not name.startswith("atb"))
    print(title)
    for name, figure in figures.items():
        line = f"  {name:20} {figure.median * 1e3:9.2f} ms  +-{figure.spread:4.0%}  {peer / figure.median:5.2f}x"
        print(line, flush=True)


def check(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-3)


def generate():
    prompt = transformers.AutoTokenizer.from_pretrained(MODEL)("Once upon a time, there was", return_tensors="pt")
    runs = {}
    for dtype in ("float32", "bfloat16", "float16"):
        stock = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
        for name, model in (("stock", stock), ("atb", atb.accelerate(copy.deepcopy(stock)))):
            runs[f"{name} {dtype}"] = partial(model.generate, **prompt, min_new_tokens=32, max_new_tokens=32)
    tokens = {name: run() for name, run in runs.items()}
    check(tokens["atb float32"], tokens["stock float32"])
    race("generate(), 32 greedy tokens", runs, 3, warm=True)


def flux_attention():
    width = HEADS * HEAD
    return FluxAttention(width, HEADS, HEAD, bias=True, added_kv_proj_dim=width, out_dim=width, eps=1e-6).eval()


def prologue_inputs(dtype, image=IMAGE):
    angles = torch.randn(TEXT + image, HEAD // 2).repeat_interleave(2, 1)
    streams = [[torch.randn(1, length, HEADS * HEAD).to(dtype) for _ in "qkv"] for length in (image, TEXT)]
    return *streams, (angles.cos(), angles.sin())


def stock_prologue(attn, image, text, tables):
    """The steps of FluxAttnProcessor between its projections and its attention."""
    (q, k, v), (text_q, text_k, text_v) = ([x.unflatten(-1, (-1, HEAD)) for x in xs] for xs in (image, text))
    q = torch.cat([attn.norm_added_q(text_q), attn.norm_q(q)], 1)
    k = torch.cat([attn.norm_added_k(text_k), attn.norm_k(k)], 1)
    return *(apply_rotary_emb(x, tables, sequence_dim=1) for x in (q, k)), torch.cat([text_v, v], 1)


def diffusers():
    stock = flux_attention()
    fused = atb.accelerate(copy.deepcopy(stock))
    for dtype in (torch.float32, torch.bfloat16):
        image, text, tables = prologue_inputs(dtype)
        attn = copy.deepcopy(stock).to(dtype)
        ours = partial(prepare, attn, image, text, text_first=True, tables=tables, rotated=TEXT + IMAGE)
        theirs = partial(stock_prologue, attn, image, text, tables)
        tolerance = 1e-3 if dtype == torch.float32 else 2**-5
        torch.testing.assert_close([x.transpose(1, 2) for x in ours()], theirs(), rtol=tolerance, atol=tolerance)
        race(f"Flux, preparing Q, K and V, {dtype}", {"stock": theirs, "atb": ours}, 7)
    inputs = torch.randn(1, IMAGE, HEADS * HEAD), torch.randn(1, TEXT, HEADS * HEAD), None, tables
    check(fused(*inputs), stock(*inputs))
    blocks = {"stock": partial(stock, *inputs), "atb": partial(fused, *inputs)}
    race("Flux, the attention block, float32", blocks, 3, warm=True)


def against_inductor(title, function, inputs):
    """Inductor has static shapes and frozen weights, its fastest setting."""
    runs = {"eager": partial(function, *inputs)}
    for backend in ("atb", "inductor"):
        runs[backend] = partial(torch.compile(function, backend=backend, dynamic=False), *inputs)
        print(f"{title}, first call: {backend} {timed(runs[backend]):.2f} s")
        check(runs[backend](), runs["eager"]())
    race(title, runs, 9)


def compile():
    torch._inductor.config.freezing = True
    config = transformers.AutoConfig.from_pretrained(MODEL, attn_implementation="sdpa")
    block = LlamaDecoderLayer(config, 0).eval()
    with fresh_cache():
        # Dynamo's start-up is common to both. So that it falls on neither, it is paid here.
        print(f"Dynamo's start-up: {timed(lambda: torch.compile(torch.neg, backend='eager')(torch.ones(2))):.2f} s")
        for tokens in (128, 1):
            inputs = torch.randn(1, tokens, config.hidden_size), tuple(torch.randn(2, 1, tokens, config.head_dim))
            against_inductor(f"Llama block, {tokens} tokens", lambda x, t: block(x, position_embeddings=t), inputs)
        against_inductor("Flux prologue", stock_prologue, (flux_attention(), *prologue_inputs(torch.float32)))


if __name__ == "__main__":
    torch.manual_seed(0)
    with torch.no_grad():
        {"generate": generate, "diffusers": diffusers, "compile": compile}[sys.argv[1]]()
