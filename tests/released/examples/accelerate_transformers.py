"""Generates with a transformers model whose decoder runs as one planned graph."""

from transformers import AutoModelForCausalLM, AutoTokenizer

import atb_py as atb

name = "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(name)
model = atb.accelerate(AutoModelForCausalLM.from_pretrained(name))

tokens = model.generate(**tokenizer("The capital of France is", return_tensors="pt"), max_new_tokens=12)
print(tokenizer.decode(tokens[0]))
