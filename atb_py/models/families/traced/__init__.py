"""Any decoder that transformers defines, traced from that definition.

The model is called as for a step of decoding, with each token as a batch row of length 1. A row can then learn of
earlier tokens only through the cache, or through a state in a module, which is refused. So all that needs
replacing, or refusing, shows itself there.
"""
