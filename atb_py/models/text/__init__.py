"""Between text and tokens, by way of transformers' tokenizer."""
