"""The operations that carry a state from token to token, in the place of a KV cache."""
