"""What only programs written for torch_atb, and old pickles, need. `atb_py` exports it; nothing else depends on it."""
