"""First stage: running a function on stand-ins for its tensors records its graph."""
