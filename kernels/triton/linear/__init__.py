"""The matrix products that no library has: by experts, and by quantized weights."""
