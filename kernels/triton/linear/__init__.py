"""The matrix products that no library has: by experts, and by quantized weights. Also rows of such a weight."""
