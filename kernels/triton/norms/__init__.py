"""The Triton kernels for norms, softmax and the quantizing that follows them."""
