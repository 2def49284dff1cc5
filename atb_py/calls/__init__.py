"""What is derived from an op's declared call: the public function, and its `torch.ops.atb_py` operators."""
