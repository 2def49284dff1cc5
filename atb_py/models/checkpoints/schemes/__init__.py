"""Quantized safetensors checkpoints: one file for each `quant_method` of config.json."""
