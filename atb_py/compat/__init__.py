"""What only programs written for torch_atb need. `atb_py` exports it; nothing else depends on it."""
