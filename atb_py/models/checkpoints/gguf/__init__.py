"""GGUF: llama.cpp's files, which hold a model's config, weights and vocabulary."""
