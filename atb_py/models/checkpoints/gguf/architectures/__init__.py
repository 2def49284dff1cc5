"""GGUF's architectures, each as the model of transformers that it was converted from. table.py lists them."""
