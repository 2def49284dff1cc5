"""What the hand-written families share: the numbers of a config, the weights that they imply, and the layers."""
