"""Saves one random layer of Llama-8B's shape as a model, to see that speed does not hang on SmolLM2's sizes.

python benchmarks/random_layer.py .peers/llama-8b-layer && make bench MODEL=.peers/llama-8b-layer
"""

import sys

import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

# llama.cpp's converter needs a tokenizer that it knows. The small vocabulary also keeps the head in proportion.
tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
config = LlamaConfig(
    vocab_size=len(tokenizer),
    hidden_size=4096,
    intermediate_size=14336,
    num_hidden_layers=1,
    num_attention_heads=32,
    num_key_value_heads=8,
    max_position_embeddings=8192,
    tie_word_embeddings=True,
)
torch.manual_seed(0)
model = LlamaForCausalLM(config)
# A strong embedding gives each token a clear winner, so that engines can be checked against each other.
model.model.embed_tokens.weight.data *= 16
model.bfloat16().save_pretrained(sys.argv[1])
tokenizer.save_pretrained(sys.argv[1])
