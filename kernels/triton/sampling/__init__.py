"""The Triton kernels for sorting and sampling."""
