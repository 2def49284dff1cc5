"""Runs a transformers language model as one planned graph."""
