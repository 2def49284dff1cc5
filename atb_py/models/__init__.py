"""Language models as planned graphs. Private: `atb_py` exports `LLM`, `Decoder` and `Batch`."""
