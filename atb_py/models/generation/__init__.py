"""From prompts to tokens: the running batch, its KV memory, and the choice of each token."""
