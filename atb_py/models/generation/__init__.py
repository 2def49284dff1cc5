"""From prompts to tokens: batching, KV memory, sampling and text."""
