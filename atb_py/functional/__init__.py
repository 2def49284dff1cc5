"""The unit calls. Each gives new tensors, or writes `out=`; inside `@atb.graph`, it adds a node."""
