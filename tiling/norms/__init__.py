"""The tilings for norms, softmax and the quantizing that follows them."""
