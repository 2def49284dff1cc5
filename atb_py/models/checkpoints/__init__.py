"""A model's files: its config, and the weights that each rank reads."""
