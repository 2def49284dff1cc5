"""`torch.compile(model, backend="atb")`: the stretches of a graph that we support run as planned graphs."""
