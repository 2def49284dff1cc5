"""A model's files: finding them, and reading its config, its tensors and its adapters."""
