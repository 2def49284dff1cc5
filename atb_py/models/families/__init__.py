"""The layers of each kind of model, in plain ops."""
